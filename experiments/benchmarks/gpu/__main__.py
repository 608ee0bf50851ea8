"""resumable on an accelerator, beside its peers. `make gpu-report` runs these with the tests, and writes a page.

python -m experiments.benchmarks.gpu
python -m experiments.benchmarks.gpu gpt2 waits --json figures.json
python -m experiments.benchmarks.gpu --device cpu --small
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from experiments.benchmarks.gpu.runner import TIME_LIMITS, Options, run_apart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TIME_LIMITS)} (default: all)")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="CUDA_VISIBLE_DEVICES picks the GPU")
    parser.add_argument("--small", action="store_true", help="shrink everything, only to see that it runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, with every round")
    args = parser.parse_args()
    for name in args.names:
        if name not in TIME_LIMITS:
            parser.error(f"There is no benchmark {name!r}. Choose from {', '.join(TIME_LIMITS)}.")

    results = []
    for name in args.names or TIME_LIMITS:
        results.append(run_apart(name, Options(args.device, args.small)))
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))
    if failed := [result.name for result in results if result.failures]:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()

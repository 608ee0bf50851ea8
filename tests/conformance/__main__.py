"""Stop and resume real third-party packages, and count the verdicts. It fails if any case is inexact, or fails.

python -m tests.conformance
python -m tests.conformance --sample
SHOW_TRACEBACKS=1 python -m tests.conformance soap "timm's"
"""

import argparse
import collections
import gc
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import resumable as rs
from tests.conformance import harness

SOURCES = ["packages", "optimizers", "schedulers", "architectures", "metrics_and_transforms"]
VERDICTS = [harness.EXACT, harness.REFUSED, harness.INEXACT, harness.FAILED, harness.NOT_APPLICABLE]
CASES = []  # Filled before the workers are forked, as a case cannot be pickled.


def load_cases(words, only_sample):
    modules = [importlib.import_module(f"tests.conformance.{name}") for name in SOURCES]
    every = [case for module in modules[1:] for case in module.cases()]
    named = [case for case in every if not words or any(word in f"{case.group}: {case.name}" for word in words)]
    return [case for case in named if case.is_in_sample or not only_sample]


def judge(number, leave_out):
    return harness.judge(CASES[number], leave_out)


def table(counts):
    rows = [["Package", *VERDICTS], ["---", *["--:"] * len(VERDICTS)]]
    everything = sum(counts.values(), collections.Counter())
    rows += [
        [group, *(str(own[verdict]) for verdict in VERDICTS)] for group, own in {**counts, "all": everything}.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the cases whose package or name has one of these")
    parser.add_argument("--sample", action="store_true", help="run only the few that the tests do")
    parser.add_argument("--leave-out", nargs="+", default=[], help="give the runs these patterns, to see cases fail")
    args = parser.parse_args()

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    CASES.extend(load_cases(args.words, args.sample))
    for name in rs.__all__:  # Once, and not in every forked start.
        getattr(rs, name)
    gc.freeze()

    counts = collections.defaultdict(collections.Counter)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        verdicts = pool.map(judge, range(len(CASES)), [args.leave_out] * len(CASES))
        for case, (verdict, detail) in zip(CASES, verdicts, strict=True):
            counts[case.group][verdict] += 1
            print(f"{case.group}: {case.name}: {verdict}", f"({detail})" if detail else "", flush=True)
    print(f"\n{table(counts)}")
    has_faults = any(own[harness.INEXACT] or own[harness.FAILED] or not own[harness.EXACT] for own in counts.values())
    sys.exit(has_faults or not CASES)


if __name__ == "__main__":
    main()

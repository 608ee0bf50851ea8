"""The process of one benchmark, which `runner.run_apart` starts."""

import dataclasses
import faulthandler
import importlib
import json
import pkgutil
import sys
from pathlib import Path

import torch

from experiments.benchmarks.gpu.results import Result
from experiments.benchmarks.gpu.runner import Options
from experiments.benchmarks.gpu.setup import Setup, cuda_waits


def measure(name: str, options: Options, scratch: Path) -> Result:
    """Run the benchmark of this `name`, with its files in `scratch`."""
    counter = cuda_waits if options.device == "cuda" else None
    if options.prepare:
        counter = pkgutil.resolve_name(options.prepare)()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA GPU. To try the benchmarks without one, pass --device cpu --small.")
    if options.small:
        torch.set_num_threads(1)
    setup = Setup(torch.device(options.device), options.small, scratch, counter)
    return importlib.import_module(f"{__package__}.{name}").measure(setup)


def main() -> None:
    name, options, file, time_limit = sys.argv[1:]
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(time_limit) - 2, 1))  # Shows where it hangs.
    result = Result(name, f"The benchmark `{name}`")
    with result.attempt("The benchmark"):
        result = measure(name, Options(**json.loads(options)), Path(file).parent)
    Path(file).write_text(json.dumps(dataclasses.asdict(result)))
    faulthandler.dump_traceback_later(10, exit=True)  # A peer's threads and processes may hold up the exit.


if __name__ == "__main__":
    main()

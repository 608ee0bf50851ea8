"""resumable beside its peers, in one run, with every guarantee on. Linux only.

make bench
make bench ONLY="steps save"
make bench-engines
"""

import argparse
import compileall
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GROUPS = {
    "steps": ["steps", "language", "protection", "finding", "launch"],
    "sampling": ["seek", "batches"],
    "saving": ["save", "stall", "load"],
    "corpora": ["tars", "parquet", "store", "waiting", "packing"],
    "features": ["features"],
    "goodput": ["goodput"],
    "engines": ["engines", "memory"],
}
MODULES = {name: module for module, names in GROUPS.items() for name in names}


def run_here(name: str) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    for package in "resumable", "samplers", "experiments":
        compileall.compile_dir(package, quiet=1)  # As pip has done for the peers.
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as scratch:  # Not /tmp, which may be memory.
        getattr(importlib.import_module(f"{__package__}.{MODULES[name]}"), name)(Path(scratch))
    print(f"\nThe benchmark `{name}` took {time.monotonic() - began:.0f} s.", flush=True)


def run_each_apart(names: list[str]) -> None:
    """Each gets a process, so that none inherits another's cached clients, settings or heap."""
    failed = [name for name in names if subprocess.run([sys.executable, "-m", str(__package__), name]).returncode]
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODULES)}")
    names = parser.parse_args().names or [name for name in MODULES if MODULES[name] != "engines"]
    if unknown := [name for name in names if name not in MODULES]:
        parser.error(f"there is no benchmark {unknown[0]!r}")
    if len(names) == 1:
        run_here(names[0])
    else:
        run_each_apart(names)


if __name__ == "__main__":
    main()

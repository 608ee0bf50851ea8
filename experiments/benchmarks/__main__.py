"""resumable beside its peers, in one run, with every guarantee on. Linux only.

make bench
make bench ONLY="steps save"
make bench-engines
"""

import argparse
import compileall
import importlib
import os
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


def main() -> None:
    modules = {name: module for module, names in GROUPS.items() for name in names}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(modules)}")
    names = parser.parse_args().names or [name for name in modules if modules[name] != "engines"]
    if unknown := [name for name in names if name not in modules]:
        parser.error(f"there is no benchmark {unknown[0]!r}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    for package in "resumable", "samplers", "experiments":
        compileall.compile_dir(package, quiet=1)  # As pip has done for the peers.
    for name in names:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as scratch:  # Not /tmp, which may be memory.
            getattr(importlib.import_module(f"{__package__}.{modules[name]}"), name)(Path(scratch))
        print(f"\nThe benchmark `{name}` took {time.monotonic() - began:.0f} s.", flush=True)


if __name__ == "__main__":
    main()

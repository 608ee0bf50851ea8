"""The commands of the tests' cells, and what a study has stored."""

import sys
from pathlib import Path

from tests.support.launchers import ROOT

TINY = [sys.executable, ROOT / "tests/tools/study/tiny.py", "{out}", "{seed}"]
TOY = [sys.executable, "-m", "tests.tools.study.toy_cell", "{out}", "{seed}", "{lr}"]


def stored_bytes(folder):
    """The names and contents of all that a folder holds."""
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in Path(folder).rglob("*"))

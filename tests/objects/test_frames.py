"""Reading and setting the variables of running code, which differs between Python's versions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import lazy_loader
import pytest

from tests.support.launchers import ROOT
from tests.support.servers import require

OTHER_PYTHON = os.environ.get("OTHER_PYTHON", "python3.13")


@pytest.mark.parametrize("python", [sys.executable, OTHER_PYTHON], ids=["this Python", "3.13"])
def test_frames(python, tmp_path):
    require("The test of another version", [python])
    if subprocess.run([python, "-c", ""], capture_output=True).returncode:  # A version manager's stand-in.
        require("The test of another version", [f"a {python} that runs"])
    shutil.copytree(Path(lazy_loader.__file__).parent, tmp_path / "lazy_loader")  # All that `import resumable` needs.
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    script = Path(__file__).with_name("frames_check.py")
    assert len(subprocess.check_output([python, "-P", script], env=environment, text=True).split()) == 5

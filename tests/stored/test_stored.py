"""What a release has written opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest

import resumable as rs
from resumable.storage.checked_json import FORMAT
from tests.stored import job, protected_job
from tests.support import protected
from tests.support.command import invoke


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_reads_and_goes_on(tmp_path, version):
    shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path, dirs_exist_ok=True)
    expected, run = json.loads((tmp_path / "expected.json").read_text()), tmp_path / "study/runs/only/seed-1"
    assert job.summary(run) == expected["summary"]
    assert invoke("verify", run).exit_code == 0
    assert "preempted at step 7" in invoke("report", tmp_path / "study").stdout

    sharded, _ = rs.read(run).bundles[-2:]
    rs.fork(run, tmp_path / "fork", sharded)
    for path in run, tmp_path / "fork":
        job.train(path)
        assert rs.read(path).status == "completed"
        assert job.draws(path) == expected["draws"]


def test_a_stored_protected_run_goes_on_and_its_random_keys_stay(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1-protected"), tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert rs.read(tmp_path / "run").progress.step == 6
    assert protected.launch(protected_job.train, tmp_path / "run") == expected
    assert protected.launch(protected_job.train, tmp_path / "new") == expected

"""`resumable check` and `resumable ablate` on a protected script."""

import sys

import pytest

import resumable as rs
from tests.support.command import finished
from tests.support.launchers import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, torch, resumable as rs
run = rs.protect(sys.argv[1], LEAVE_OUT)
torch.manual_seed(int(sys.argv[2]))
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[3]))
count = 0
for epoch in run.loop(range(2)):
    for x in run.loop(torch.utils.data.DataLoader(torch.arange(3.0), shuffle=True)):
        count += 1
        optimizer.zero_grad()
        (model(x) - count).square().backward()
        optimizer.step()
    run.log({"valid/loss": model(x).abs()})
"""


def script(folder, leave_out=()):
    (folder / "train.py").write_text(SCRIPT.replace("LEAVE_OUT", f"leave_out={list(leave_out)}"))
    return [sys.executable, str(folder / "train.py"), "{out}"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("leave_out", [[], ["count"]])
def test_check_tells_an_exact_script_from_one_that_is_not(tmp_path, monkeypatch, leave_out):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    verdict = rs.testing.check([*script(tmp_path, leave_out), "1", "0.1"])
    assert (verdict.exact, verdict.deterministic) == (not leave_out, True), verdict.message


@pytest.mark.exhaustive
def test_ablate_varies_the_scripts_own_seed(tmp_path):
    study = tmp_path / "study"
    code, text = finished(
        "ablate", study, "--seeds=1-2", "--vary=lr=0.1,0.01", "--", *script(tmp_path), "{seed}", "{lr}"
    )
    assert code == 0, text
    views = [rs.read(path) for path in sorted(study.glob("runs/*/seed-?"))]
    assert [view.info()["settings"]["seed"] for view in views] == [1, 2, 1, 2]
    assert len({view.digest() for view in views}) == 4
    code, text = finished("report", study)
    assert code == 0 and "valid/loss" in text, text

"""The command, as a process and in this one, and runs that consist of a ledger alone."""

import math
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from resumable.history.ledger import storable
from resumable.history.progress import Progress
from resumable.storage.checked_json import FORMAT, seal
from resumable.tools.cli import app
from tests.support.launchers import ROOT, running

RESUMABLE = [sys.executable, "-m", "resumable"]
TINY = [sys.executable, ROOT / "tests/study/tiny.py", "{out}", "{seed}"]
TOY = [sys.executable, "-m", "tests.study.toy_cell", "{out}", "{seed}", "{lr}"]


def started(*words, **options):
    return running(*RESUMABLE, *words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finished(*words, **options):
    """The exit code and the output."""
    with started(*words, **options) as process:
        text, _ = process.communicate(timeout=250)
        return process.returncode, text


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def stored_bytes(folder):
    """The names and contents of all that a folder holds."""
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in Path(folder).rglob("*"))


def write_run(path, scores, seed=1, status="completed", cause="", settings=None, closing=None, breaks=(), **opening):
    """One step for each of `scores`, which are its valid/loss. `breaks` are the steps after which it was preempted."""
    settings = {"seed": seed, "config.seed": seed, "config.out": str(path), "train.batch_size": 8} | (settings or {})
    settings = {"monitor": "valid/loss", "mode": "min"} | settings
    (path / "ledger").mkdir(parents=True)
    progress, ends = Progress(), [*breaks, len(scores)]
    for start, end in enumerate(ends, 1):
        first = {"kind": "start", "format": FORMAT, "time": 0, "cause": "", "parent": start - 1, "notes": []}
        first |= {"settings": settings, "total_steps": len(scores), "progress": dict(vars(progress))}
        first |= {"incidental": ["config.out", "config.workers"]} | opening
        records = [first]
        for score in scores[progress.step : end]:
            values = storable({"train/loss": 2 * score, "valid/loss": score})
            step = {"kind": "step", "step": progress.step + 1, "samples": 8, "weight": 8, "seconds": 0}
            step |= {"values": values} | ({"skipped": {}} if math.isnan(score) else {})
            records.append(step)
            progress.advance(step)
            if score < (float("inf") if progress.best_score is None else progress.best_score):
                progress.best_score, progress.best_step = score, progress.step
        if closing and start == len(ends):
            records.append({"kind": "closing", "step": end, "values": closing, "progress": vars(progress)})
        if ending := status if start == len(ends) else "preempted":
            stop = {"kind": "stop", "status": ending, "cause": cause, "time": 0, "scores": closing or {}}
            records.append(stop | {"progress": vars(progress)})
        (path / "ledger" / f"start-{start:04d}.jsonl").write_bytes(b"".join(map(seal, records)))
    return path

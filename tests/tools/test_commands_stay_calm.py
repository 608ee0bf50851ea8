"""The commands show users' text as text, and give a result or a clear error on a damaged or just-starting run."""

import contextlib
import random
import shutil
import sys
import warnings
from pathlib import Path

import pytest

import resumable as rs
from resumable.storage.folder_lock import acquire
from resumable.tools import cli
from resumable.tools.study.folder import Study
from tests.support import toy

HOSTILE = "a\x1b[2J\x9b\r\nstatus    forged"
SPELLED = "a\\x1b[2J\\x9b\\r\\nstatus    forged"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command as its entry point does, and returns all that it shows."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["resumable", *map(str, words)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ending:
            warnings.simplefilter("always")
            cli.main()
        message = ending.value.code if isinstance(ending.value.code, str) else ""
        return "".join(capsys.readouterr()) + message

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    return run


def assert_is_text(shown):
    assert SPELLED in shown
    assert all(line.isprintable() and not line.startswith("status    forged") for line in shown.split("\n"))


def test_a_users_text_stays_text(command, capsys):
    def loss(model, batch):
        output = toy.loss(model, batch)
        return rs.Output(output.loss, metrics={HOSTILE: output.loss.detach()})

    def fail(run):
        if run.progress.step == 2:
            raise ValueError(HOSTILE)

    toy.train(HOSTILE, run={"config": {HOSTILE: 1}, "verbose": True}, loss=loss, max_steps=2)
    assert_is_text(capsys.readouterr().err)
    with pytest.raises(ValueError):
        toy.train("failed", run={"config": {HOSTILE: 2}}, before=fail)
    for words in [
        ["status", "failed"],
        ["status", HOSTILE],
        ["status", f"{HOSTILE}-absent"],
        ["stop", HOSTILE],
        ["diff", HOSTILE, "failed"],
        ["fork", HOSTILE, "child"],
        ["report", HOSTILE, "failed"],
        ["report", HOSTILE, "--metric=absent"],
        ["check", "--", "sh", "-c", 'printf %s "$0" | tr "\\r\\n" XY; echo {out}', HOSTILE],
    ]:
        shown = command(*words)
        assert_is_text(shown.replace("XY", "\\r\\n"))


def test_an_error_keeps_its_own_lines_and_no_others(command):
    def refusal(study, word):
        Study(path=Path(study), command=["true", word], variants={"baseline": {}}, seeds=[1], threads=1).write()
        Path(study, "runs/baseline/seed-1").mkdir(parents=True)
        return command("ablate", study, "--seeds=1", "--", "true", "{out}", "{seed}")

    shown = refusal("hostile", HOSTILE)
    assert_is_text(shown)
    assert shown.startswith("error: ")
    assert shown.count("\n") == refusal("harmless", "word").count("\n") > 1


def damage(file, draw):
    content = file.read_bytes()
    place = draw.choice([0, draw.randrange(len(content) + 1), max(0, len(content) - 9)])
    damaged = draw.choice([None, content[:place], content[:place] + b"\xff" + content[place + 1 :]])
    if damaged is None:
        file.unlink()
    else:
        file.write_bytes(damaged)


def try_commands(command, run):
    """Any error other than the command's own exit fails the test."""
    for words in ["status"], ["stop"], ["diff", "sound"], ["report"], ["report", "sound", "--at=best"]:
        assert command(words[0], run, *words[1:])
    assert command("report", "study", "--format=json")


@pytest.mark.slow
def test_no_command_gives_a_traceback_on_a_damaged_or_starting_run(command):
    toy.train_until("parent", 2)
    rs.fork("parent", "sound")
    toy.train("sound", max_steps=7)
    study = Study(path=Path("study"), command=["x"], variants={"a": {}, "b": {}}, seeds=[1], threads=1)
    study.write()
    run = study.cells[0].run
    shutil.copytree("sound", study.cells[1].run)
    try_commands(command, run)
    with contextlib.closing(acquire(run, lambda: 1)):
        assert "running" in command("status", run) and "running" in command("report", "study", "--format=html")
        assert command("diff", run, "sound") and command("report", run, "sound")

    for seed in range(30):
        shutil.rmtree(run)
        shutil.copytree("sound", run)
        draw = random.Random(seed)
        records = sorted([*run.glob("ledger/*"), *run.glob("*.json"), *run.glob("bundles/*/manifest.json")])
        for file in draw.sample(records, draw.randint(1, 3)):
            damage(file, draw)
        if seed % 10 == 0:
            shutil.rmtree(run / "ledger")
        try_commands(command, run)

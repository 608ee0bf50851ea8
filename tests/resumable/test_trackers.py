"""Trackers, media, and the experiments' command line."""

import contextlib
import json
import random
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resumable as rs
from tests.support import toy
from tests.support.ranks import on_ranks, rank


def with_media(path, trackers, **options):
    runs = []

    def after(scores):
        runs[-1].show("words", f"loss *{scores['valid/loss']}*")
        runs[-1].show("picture", torch.rand(4, 5))
        runs[-1].show("sound", torch.rand(80), rate=8000)
        runs[-1].show("number", 0.5)

    before = options.pop("before", lambda run: None)
    toy.train(
        path,
        run={"trackers": trackers},
        before=lambda run: (runs.append(run), before(run)),
        after_validation=after,
        **options,
    )


class Unruly(rs.Tracker):
    def scalars(self, step, values):
        random.random()
        if step == 9:
            raise ConnectionError("down")


def test_media_reach_tensorboard_and_no_tracker_changes_the_run(tmp_path, capsys):
    with_media(tmp_path / "tracked", [Unruly()])
    toy.train(tmp_path / "plain")
    assert toy.outcome(tmp_path / "tracked") == toy.outcome(tmp_path / "plain")
    assert capsys.readouterr().err.count("Unruly has failed") == 1
    events = EventAccumulator(str(tmp_path / "tracked" / "tensorboard")).Reload()
    shown = (
        events.Tensors("words/text_summary"),
        events.Images("picture"),
        events.Audio("sound"),
        events.Scalars("number"),
    )
    assert [[event.step for event in each] for each in shown] == [[6, 12, 18]] * 4
    assert (shown[1][0].height, shown[1][0].width, shown[2][0].sample_rate) == (4, 5, 8000)


def thrice_with_wandb(path):
    for options in {"stop_at": 4}, {"save_every": 8, "before": lambda run: 1 / (11 - run.progress.step)}, {}:
        with contextlib.suppress(SystemExit, ZeroDivisionError):
            with_media(path, [rs.WandB(project="test", mode="offline")], **options)


def wandb_records(file):
    """The log is in LevelDB's format: blocks of 32 KiB, with records that may go on in the next."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending, position = pending + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_wandb_gets_one_run_with_each_step_once(tmp_path, monkeypatch):
    on_ranks(1, thrice_with_wandb, tmp_path)
    records = [record for file in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in wandb_records(file)]
    assert {record.run.run_id for record in records if record.HasField("run")} == {
        rs.read(tmp_path).starts[0]["identity"]
    }
    rows = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    losses = [(int(row["_step"]), json.loads(row["train/loss"])) for row in rows if "train/loss" in row]
    assert losses == rs.read(tmp_path).history("train/loss")
    assert [int(row["_step"]) for row in rows if row.keys() >= {"words", "picture", "sound", "valid/loss"}] == [
        6,
        12,
        18,
    ]


def with_a_straggler(path):
    toy.train(path, before=lambda run: time.sleep(0.5 * rank()), max_steps=2)


@pytest.mark.slow
def test_a_straggler_shows(tmp_path):
    on_ranks(2, with_a_straggler, tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("straggler/busy_seconds_rank")[-1].value == 1
    own = [events.Scalars(f"rank_loss/{number}")[-1].value for number in range(2)]
    assert min(own) < rs.read(tmp_path).history("train/loss")[-1][1] < max(own)


def parse(*words):
    parser = rs.argument_parser()
    parser.add_argument("--optim.lr", type=float, default=0.1)
    parser.add_argument("--optim.warmup-steps", type=int, default=1)
    return parser.parse_args(list(map(str, words)))


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["plain", "BOM"])
def test_a_yaml_file_with_dotted_overrides_is_stored_with_the_run(tmp_path, start):
    (tmp_path / "a.yaml").write_bytes(f"{start}seed: 3\r\n\r\noptim:\r\n  lr: 1e-3\r\n  warmup_steps: 5\r\n".encode())
    args = parse("--config", tmp_path / "a.yaml", "--optim.warmup-steps=7", "--out", tmp_path / "run")
    toy.train(args.out, run={"config": args}, max_steps=1)
    stored = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert [stored[f"config.{key}"] for key in ("seed", "optim.lr", "optim.warmup_steps")] == [3, 0.001, 7]
    same = parse(
        "--seed=3", "--optim.lr=0.001", "--optim.warmup-steps=7", "--out", args.out, "--resume", "--local_rank=1"
    )
    toy.train(args.out, run={"config": same}, max_steps=2)


@pytest.mark.parametrize("words", [["--optim.l=1"], ["--config", "a.yaml"]])
def test_a_misspelt_key_is_an_error(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("optim:\n  l: 1\n")
    with pytest.raises(SystemExit):
        parse("--out=x", *words)
    assert "optim.l" in capsys.readouterr().err.partition("error")[2]

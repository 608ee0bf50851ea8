"""Collation may drop samples or give None, and a loss may give None."""

import pytest
import torch
from torch import nn
from torch.utils import data

import resumable as rs
from tests.support import resuming, toy
from tests.support.cases import exhaustive, slow
from tests.support.errors import all_fail, raises

READABLE = [0, 1, 4, 8, 9, 13]


class Patchy(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return resuming.rows(20)[index] if index in READABLE else None


def collate(rows):
    rows = [row for row in rows if row is not None]
    return torch.stack(rows) if rows else None


def loss(model, batch):
    return None if batch is None else rs.Output(resuming.square(model, batch), predictions=batch)


def patchy(path, stops=False, engine="ddp"):
    loader = data.DataLoader(Patchy(), 2, collate_fn=collate)
    with toy.open_run(path, engine=engine) as run:

        def stopping(model, batch):
            if stops and model.training:
                run.preempt()
            return loss(model, batch)

        run.fit(resuming.small_model(), stopping, train=loader, valid=loader, micro_batches=2, clip_norm=1.0)


@pytest.mark.parametrize(
    ("ranks", "engine"), [(1, "ddp"), exhaustive(2, "ddp"), slow(2, "elastic"), exhaustive(1, "fsdp")]
)
def test_batches_without_a_loss_count_for_nothing(tmp_path, ranks, engine):
    progress = resuming.assert_exact(patchy, tmp_path, ranks, engine=engine).progress
    assert (progress.step, progress.updates, progress.skipped_steps, progress.weight) == (5, 4, 0, len(READABLE))


def test_a_validation_weighs_and_lists_the_samples_that_are_left(tmp_path):
    rows, seen = resuming.rows(20)[READABLE], []
    loader = rs.Loader(Patchy(), batch_size=2, collate_fn=collate)
    with toy.open_run(tmp_path) as run:
        scores = run.validate(nn.Identity(), loss, loader, lambda found: seen.extend(found) or {})
    assert scores["valid/loss"] == pytest.approx(rows.square().mean().item(), rel=1e-6)
    assert torch.equal(torch.stack(seen), rows)


@pytest.mark.parametrize(("max_steps", "steps"), [(3, 3), (1000, 50)])
def test_a_loss_that_never_comes_is_an_error(tmp_path, max_steps, steps):
    with raises("bad_loss_result", steps, "return"):
        resuming.fitting(tmp_path, make_loss=lambda: lambda model, batch: None, valid=None, max_steps=max_steps)


def always_none(path):
    resuming.fitting(path, make_loss=lambda: lambda model, batch: None, run={"engine": "fsdp"})


@pytest.mark.slow
def test_a_sharded_engine_says_why_it_needs_a_loss(tmp_path):
    all_fail(2, ["loss_is_none", "weight=0"], always_none, tmp_path)

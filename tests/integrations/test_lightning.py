"""Lightning's Trainer, with the one added line."""

import copy
import random

import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import resumable as rs
from tests.integrations.test_loop_shapes import rows, shuffled
from tests.support import protected
from tests.support.errors import in_order, raises
from tests.support.faults import Fault, Once
from tests.support.protected import launch, same, stop_at

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def module_of(library, lr=0.05, is_manual=False):
    class Module(library.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.automatic_optimization = not is_manual
            self.net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
            self.mean = torchmetrics.MeanMetric()
            self.seen = []

        def on_train_epoch_start(self):
            self.total = 0.0
            self.seen.append("an epoch")

        def training_step(self, batch, batch_idx):
            batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
            loss = self.net(batch).square().mean()
            self.total += loss.item()
            self.mean(loss)
            self.log("train_loss", loss, on_epoch=True)
            self.log("train_mean", self.mean, on_step=False, on_epoch=True)
            if batch_idx == 0:
                self.log("train_first", loss, on_step=False, on_epoch=True, reduce_fx="max")
            if is_manual:
                self.manual_backward(loss)
                self.optimizers().step()
                self.optimizers().zero_grad()
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.net(batch).square().mean() + random.random())

        def on_train_epoch_end(self):
            self.seen.append((self.total, copy.deepcopy(dict(self.trainer.callback_metrics))))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    library.seed_everything(0, verbose=False)
    return Module(lr)


def fit(path, library=lightning, data=shuffled, protects=True, module=(), checkpoint=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1, "accelerator": "cpu"}
    trainer = library.Trainer(default_root_dir=path, **{"max_epochs": 2, **quiet, **options})
    model = module_of(library, *module)
    if protects:
        rs.protect(trainer, verbose=False)
    trainer.fit(model, data(), DataLoader(rows(2), batch_size=2), ckpt_path=checkpoint)
    return model.seen, trainer.global_step, trainer.current_epoch, dict(model.state_dict())


class Stream(IterableDataset):
    def __iter__(self):
        return (row * random.random() for row in rows(5))


CASES = {
    "validation in mid-epoch": {"data": lambda: shuffled(10), "val_check_interval": 2, "accumulate_grad_batches": 3},
    "a stream, up to max_steps": {"data": lambda: DataLoader(Stream(), batch_size=2), "max_epochs": -1, "max_steps": 7},
    "two loaders": {"data": lambda: {"long": shuffled(8), "short": shuffled(4)}, "precision": "bf16-mixed"},
    "manual, by the older name": {"library": pytorch_lightning, "module": (0.05, True), "limit_train_batches": 2},
}


@pytest.mark.parametrize("name", CASES)
def test_a_stop_at_every_step_changes_nothing(tmp_path, name):
    protected.assert_exact(lambda path: fit(path, **CASES[name]), tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2),
        lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
    ],
    ids=["averaging", "pruning"],
)
def test_callbacks_that_change_the_model_or_its_schedule(tmp_path, make):
    protected.assert_exact(lambda path: fit(path, data=lambda: shuffled(4), max_epochs=4, callbacks=[make()]), tmp_path)


def test_the_tuner_may_run_first(tmp_path):
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=1, accelerator="cpu", enable_progress_bar=False)
    model = module_of(lightning)
    rs.protect(trainer, verbose=False)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(model, shuffled(), num_training=4, update_attr=False)
    trainer.fit(model, shuffled())
    assert rs.read(tmp_path).progress.step == 3


def test_early_stopping_comes_at_the_same_epoch(tmp_path):
    def script(path):
        stopping = callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)
        return fit(path, data=lambda: shuffled(4), max_epochs=9, callbacks=[stopping])

    assert protected.assert_exact(script, tmp_path)[1:3] == (6, 3)
    assert [step for step, _ in rs.read(tmp_path / "stopped").history("valid/loss")] == [2, 4, 6]


def test_a_checkpoint_from_before_the_added_line_is_continued(tmp_path):
    fit(tmp_path / "old", protects=False, max_epochs=1)
    old = next((tmp_path / "old").rglob("*.ckpt"))
    _, steps, epochs, weights = protected.assert_exact(lambda path: fit(path, checkpoint=old, max_epochs=3), tmp_path)
    assert (steps, epochs, rs.read(tmp_path / "stopped").progress.step) == (9, 3, 6)
    own = torch.load(max((tmp_path / "unbroken").rglob("*.ckpt")))
    assert same(dict(own["state_dict"]), weights)


def test_more_epochs_extend_a_finished_run(tmp_path):
    launch(fit, tmp_path / "extended")
    extended, unbroken = (launch(lambda path: fit(path, max_epochs=3), tmp_path / n) for n in ("extended", "unbroken"))
    assert same(extended, unbroken)


def test_a_resume_under_other_settings_is_refused(tmp_path):
    launch(fit, tmp_path, act=stop_at(2))
    with raises(rs.SettingsChanged, in_order("lr", 0.05, 0.1)):
        launch(lambda path: fit(path, module=(0.1,)), tmp_path)
    assert rs.read(tmp_path).status == "preempted"


@pytest.mark.parametrize("call", [3, 4])
def test_an_error_after_the_logging_saves_the_last_finished_step(tmp_path, monkeypatch, call):
    with monkeypatch.context() as patch, pytest.raises(Fault):
        patch.setattr(lightning.LightningModule, "on_after_backward", Once(call))
        launch(fit, tmp_path / "failed")
    assert rs.read(tmp_path / "failed").bundles[-1] == f"step-{call - 1:08d}-start-1"
    assert same(launch(fit, tmp_path / "failed"), launch(fit, tmp_path / "unbroken"))

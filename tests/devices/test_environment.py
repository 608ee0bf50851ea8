"""Which device and back end a rank takes, and what a start records of them."""

import gc
import os
import platform
import weakref

import pytest
import torch

import resumable as rs
from resumable.distributed import environment
from tests.support import toy
from tests.support.constants import set_constant
from tests.support.devices import DEVICE
from tests.support.ranks import KILLED, attempt, die, on_ranks

pytestmark = pytest.mark.accelerator


def train_on_one_device(path, **options):
    os.environ["SIMULATED_DEVICE_IS_SHARED"] = "1"
    toy.train(path, run={"device": f"{DEVICE}:0"}, epochs=1, **options)


@pytest.mark.slow
def test_two_ranks_on_one_device_talk_over_gloo_and_say_so(tmp_path):
    on_ranks(2, train_on_one_device, tmp_path)
    (start,) = rs.read(tmp_path).starts
    assert start["environment"]["backend"] == "gloo"
    assert start["stop"]["status"] == "completed"
    assert "share one device" in start["notes"][0]


def train_in_tf32(path):
    torch.set_float32_matmul_precision("high")
    toy.train(path, epochs=1)


@pytest.mark.slow
def test_a_resume_names_a_change_of_tf32(tmp_path):
    toy.train_until(tmp_path, 2)
    on_ranks(1, train_in_tf32, tmp_path)
    first, second = rs.read(tmp_path).starts
    assert "matmul" not in first["environment"]["tf32"]
    assert [note.partition(" from ")[0] for note in second["notes"]] == ["tf32 changed"]


@pytest.mark.gpu
def test_a_start_records_the_gpu_and_its_libraries(tmp_path):
    toy.train(tmp_path, max_steps=1)
    recorded = rs.read(tmp_path).starts[0]["environment"]
    assert recorded["device"] == torch.cuda.get_device_name(0)
    assert (recorded["cuda"], recorded["cudnn"]) == (torch.version.cuda, torch.backends.cudnn.version())


ON_EIGHT_GPUS = {
    "ranks": 8,
    "backend": "nccl",
    "rank_independent": False,
    "deterministic": True,
    "other_devices": [],
    "ranks_per_node": [8],
    "nccl": "2.28.9",
    "nccl_settings": {},
    "cudnn": 91900,
}


@pytest.mark.device
@pytest.mark.parametrize(
    ("both", "change", "matters"),
    [
        ({}, {"ranks_per_node": [4, 4]}, True),
        ({}, {"nccl_settings": {"NCCL_ALGO": "Tree"}}, True),
        ({}, {"other_devices": ["NVIDIA A100"]}, True),
        ({"ranks": 2}, {"nccl": "2.29.0"}, False),
        ({"rank_independent": True}, {"ranks_per_node": [4, 4]}, False),
        ({"rank_independent": True}, {"cudnn": 92000}, True),
    ],
)
def test_only_a_change_that_can_reach_the_bits_is_named(both, change, matters):
    saved = ON_EIGHT_GPUS | both
    named = [note.split()[0] for note in environment.differences(saved, saved | change)]
    assert named == (list(change) if matters else [])
    assert environment.rounds_alike(saved, saved | change) != matters


@pytest.mark.device
def test_an_entry_that_an_earlier_release_did_not_record_is_no_change():
    saved = {key: ON_EIGHT_GPUS[key] for key in ("ranks", "backend", "rank_independent", "deterministic")}
    assert environment.differences(saved, ON_EIGHT_GPUS) == []


def train_on_node(path, node, rounding):
    set_constant(platform, "node", lambda: node)

    def loss(model, batch):
        return toy.loss(model, batch).loss * rounding

    def before(run):
        if node == "first" and run.progress.step == 3:
            die()

    toy.train(path, loss=loss, before=before, micro_batches=3, epochs=1, valid=None, save_every=None)


@pytest.mark.slow
@pytest.mark.simulated
def test_other_bits_on_other_nodes_are_not_blamed_on_the_script(tmp_path):
    assert KILLED in attempt(3, train_on_node, tmp_path, "first", 1.0)
    on_ranks(3, train_on_node, tmp_path, "second", 1.000001)
    assert "on other nodes" in rs.read(tmp_path).starts[1]["notes"][-1]


def train_with_one_visible_device(path):
    os.environ["LOCAL_RANK"] = "3"  # As under srun --gpus-per-task=1, which shows each task its GPU as number 0.
    toy.train(path, run={"engine": "deepspeed", "device": f"{DEVICE}:0"}, max_steps=2)
    return os.environ["LOCAL_RANK"]


@pytest.mark.slow
def test_deepspeed_takes_the_runs_device_and_not_the_local_rank(tmp_path):
    assert on_ranks(1, train_with_one_visible_device, tmp_path) == ["3"]


def test_each_run_of_a_sweep_frees_the_one_before(tmp_path):
    models = []

    def build():
        assert [model() for model in models] == [None] * len(models)
        built = toy.Net()
        models.append(weakref.ref(built))
        return built

    gc.disable()
    try:
        for trial in range(3):
            with toy.open_run(tmp_path / str(trial)) as run:
                run.fit(build, toy.loss, train=toy.loader(), max_steps=1)
    finally:
        gc.enable()

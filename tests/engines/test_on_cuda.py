"""The promise on CUDA. Each run has processes of its own, as cuBLAS reads its settings once."""

import pytest
import torch
import torch.nn.functional as F

import resumable as rs
from tests.support import toy
from tests.support.errors import all_fail
from tests.support.ranks import KILLED, attempt, die, on_ranks

pytestmark = pytest.mark.gpu


def on_cuda(path, precision="fp32", backend=None, kill_at=None, engine="ddp", **options):
    # gloo lets several ranks share one GPU.
    run = {"device": "cuda:0" if backend == "gloo" else "cuda", "precision": precision, "backend": backend}
    run["engine"] = engine
    train = toy.loader(toy.Sequences(poisoned={4}), "dynamic", num_workers=1, pin_memory=True)

    def before(run):
        if run.progress.step == kill_at:
            die()

    toy.with_stops(toy.train, path, run=run, train=train, before=before, micro_batches=3, save_every=2, **options)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_stop_after_every_step(tmp_path, precision):
    on_ranks(1, on_cuda, tmp_path / "unbroken", precision)
    on_ranks(1, on_cuda, tmp_path / "stopped", precision, stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert rs.read(tmp_path / "stopped").starts[0]["environment"]["device"] == torch.cuda.get_device_name(0)


@pytest.mark.parametrize(("ranks", "backend"), [(1, None), (3, "gloo"), (2, "nccl")])
def test_sigkill(tmp_path, ranks, backend):
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    assert KILLED in attempt(ranks, on_cuda, tmp_path / "killed", "bf16", backend, kill_at=5)
    for name in "killed", "unbroken":
        on_ranks(ranks, on_cuda, tmp_path / name, "bf16", backend)
    assert toy.outcome(tmp_path / "killed") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "engine",
    [
        "elastic",
        "fsdp",
        rs.FSDP(offload=True),
        *(rs.DeepSpeed(stage=stage) for stage in range(4)),
        rs.DeepSpeed(offload=True),
    ],
    ids=str,
)
def test_every_engine(tmp_path, engine, precision):
    ranks = min(2, torch.cuda.device_count())
    on_ranks(ranks, on_cuda, tmp_path / "unbroken", precision, engine=engine, epochs=1)
    on_ranks(ranks, on_cuda, tmp_path / "stopped", precision, engine=engine, epochs=1, stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


def test_elastic_on_other_ranks(tmp_path):
    for ranks in 1, 3:
        on_ranks(ranks, on_cuda, tmp_path / str(ranks), "bf16", "gloo", engine="elastic")
    assert toy.outcome(tmp_path / "1") == toy.outcome(tmp_path / "3")


def fused(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def test_a_fused_optimizer(tmp_path):
    on_ranks(1, on_cuda, tmp_path / "unbroken", optimizer=fused)
    on_ranks(1, on_cuda, tmp_path / "stopped", optimizer=fused, stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


def test_a_run_moves_between_cpu_and_gpu(tmp_path):
    toy.train_until(tmp_path, 4)
    assert attempt(1, toy.train, tmp_path, run={"device": "cuda"}, stop_at=8)[0].code == 75
    toy.train(tmp_path)
    assert all("device changed" in start["notes"][0] for start in rs.read(tmp_path).starts[1:])


def ctc(model, batch):
    scores = model(batch["frames"]).log_softmax(1)
    return F.ctc_loss(scores, torch.ones(1, dtype=torch.long, device=scores.device), [len(scores)], [1])


def test_ctc_has_no_deterministic_backward(tmp_path):
    all_fail(1, ["not_deterministic", "deterministic=False"], on_cuda, tmp_path, loss=ctc)

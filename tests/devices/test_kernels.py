"""Deterministic kernels wherever they exist, ours where torch lacks them, and a name for any other."""

import json
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import resumable as rs
from resumable.devices.ctc import ctc_loss_backward
from resumable.devices.exact_kernels import nll_loss2d_forward
from tests.devices import jobs
from tests.support import toy
from tests.support.command import invoke
from tests.support.devices import DEVICE
from tests.support.errors import raises
from tests.support.launchers import ROOT
from tests.support.ranks import on_ranks, rank

pytestmark = pytest.mark.device
aten = torch.ops.aten


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_the_ctc_gradient_is_torchs(lengths, is_padded, blank_is_last):
    """Some samples have more labels than frames, and so cannot be aligned."""
    frames, labels = map(list, zip(*lengths, strict=True))
    generator = torch.Generator().manual_seed(sum(frames))
    blank = 3 if blank_is_last else 0
    log_probs = torch.randn(9, len(frames), 4, dtype=torch.float64, generator=generator).log_softmax(2)
    shape = (len(frames), 6) if is_padded else (sum(labels),)
    targets = torch.randint(3, shape, generator=generator) + (not blank_is_last)
    grad = torch.rand(len(frames), dtype=torch.float64, generator=generator)

    def gradient(backward, device):
        inputs = (log_probs.to(device), targets.to(device), frames, labels)
        return backward(grad.to(device), *inputs, *aten._ctc_loss(*inputs, blank, True), blank, True).cpu()

    # The sums are in another order, so this compares with a reference and not with another run.
    expected = gradient(aten._ctc_loss_backward, "cpu")
    torch.testing.assert_close(gradient(ctc_loss_backward, DEVICE), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("ignored", [-100, 1])
def test_the_loss_over_positions_is_torchs(reduction, has_weights, ignored):
    generator = torch.Generator().manual_seed(0)
    log_probs = torch.randn(3, 4, 2, 5, dtype=torch.float64, generator=generator)
    target = torch.randint(4, (3, 2, 5), generator=generator)
    target[0] = ignored
    log_probs[0] = -torch.inf
    weight = torch.rand(4, dtype=torch.float64, generator=generator) if has_weights else None
    expected = aten.nll_loss2d_forward(log_probs, target, weight, reduction, ignored)
    inputs = [None if tensor is None else tensor.to(DEVICE) for tensor in (log_probs, target, weight)]
    found = [tensor.cpu() for tensor in nll_loss2d_forward(*inputs, reduction, ignored)]
    torch.testing.assert_close(found, list(expected), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("shape", "dtype", "weights"),
    [((2, 1, 4), torch.int64, 3), ((2, 1, 5), torch.int32, 3), ((2, 1, 5), torch.int64, 4)],
)
def test_the_loss_over_positions_refuses_what_torchs_does(shape, dtype, weights):
    arguments = torch.zeros(2, 3, 1, 5), torch.zeros(shape, dtype=dtype), torch.ones(weights), 1, -100
    for kernel in aten.nll_loss2d_forward, nll_loss2d_forward:
        with pytest.raises(RuntimeError):
            kernel(*arguments)


def test_more_positions_than_fp16_can_count_give_no_finite_loss():
    target = torch.zeros(1, 1, 70_000, dtype=torch.int64)
    loss, _ = nll_loss2d_forward(torch.full((1, 2, 1, 70_000), -0.1, dtype=torch.float16), target, None, 1, -100)
    assert loss.isnan()


def test_settings_that_the_script_makes_inside_the_run_do_not_reach_the_steps(tmp_path):
    def loss(model, batch):
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        return toy.loss(model, batch)

    with toy.open_run(tmp_path) as run:
        torch.backends.cudnn.benchmark = True
        torch.use_deterministic_algorithms(False)
        run.fit(toy.Net, loss, train=toy.loader(), max_steps=1)


def speech_and_language_losses(model, batch):
    scores = model(batch)  # Of shape (samples, frames, classes).
    labels = (batch[:, :, 0] * 1000).long() % 4 + 1
    samples, frames = labels.shape
    ctc = F.ctc_loss(scores.log_softmax(2).transpose(0, 1), labels[:, :40], [frames] * samples, [40] * samples)
    return ctc + F.cross_entropy(scores.mT, labels)


def test_ctc_and_cross_entropy_over_positions_resume_exactly_under_the_strict_setting(tmp_path):
    def train(path, stop_at=None):
        data = rs.Loader(torch.rand(96, 300, 4, generator=torch.Generator().manual_seed(0)), batch_size=32)
        options = {"model": lambda: nn.Linear(4, 5), "loss": speech_and_language_losses, "valid": None, "epochs": 2}
        toy.train(path, run={"deterministic": True}, train=data, stop_at=stop_at, **options)

    train(tmp_path / "unbroken")
    toy.with_stops(train, tmp_path / "stopped", "every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert rs.read(tmp_path / "stopped").progress.updates == 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "memory-efficient"])
def test_attention_is_deterministic_by_default(tmp_path, dtype):
    with jobs.open_run(tmp_path) as run:
        x = torch.randn(2, 12, 2048, 64, device=run.device, dtype=dtype, requires_grad=True)
        outputs = [F.scaled_dot_product_attention(x, x, x, is_causal=True) for _ in range(5)]
        first, *others = (torch.autograd.grad(output, x, x.detach())[0] for output in outputs)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
    assert ("Flash" if dtype == torch.bfloat16 else "Efficient") in outputs[0].grad_fn.name()
    assert all(torch.equal(first, other) for other in others)


KERNEL = "put_" if DEVICE == "cpu" else "adaptive_avg_pool2d_backward_cuda"


def inexact_loss(model, batch):
    scores = model(batch["frames"])
    if DEVICE == "cpu":
        return torch.zeros(1).put_(torch.tensor([0]), scores.mean()).sum()
    return F.adaptive_avg_pool2d(scores[None], 2).square().mean()


def test_a_kernel_with_no_deterministic_form_runs_and_is_named_once(tmp_path, capfd):
    def silencing(run):
        if not run.progress.step:
            warnings.simplefilter("ignore")

    def late(model, batch):
        return (inexact_loss if rs.read(tmp_path).progress.step else toy.loss)(model, batch)

    with warnings.catch_warnings():
        toy.train(tmp_path, run={"verbose": True}, loss=late, before=silencing, epochs=1, valid=None)
    (kernel,) = rs.read(tmp_path).inexact_kernels
    assert KERNEL in kernel
    assert capfd.readouterr().err.count(KERNEL) == 1
    rs.fork(tmp_path, tmp_path / "fork")
    assert rs.read(tmp_path / "fork").inexact_kernels == [kernel]
    toy.train(tmp_path, epochs=2, valid=None)  # A later start without it cannot make up for it.
    assert f"cannot be promised, as there is no deterministic form of {kernel}" in invoke("status", tmp_path).stdout
    assert json.loads(invoke("status", tmp_path, "--json").stdout)["inexact_kernels"] == [kernel]


def test_other_warnings_still_show_and_the_process_gets_its_settings_back(tmp_path):
    def settings_now():
        flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled()
        return flags, warnings.showwarning, os.environ.get("FLASH_ATTENTION_DETERMINISTIC")

    with pytest.warns(UserWarning, match="of the script's own"):
        before = settings_now()
        with jobs.open_run(tmp_path):
            assert os.environ["FLASH_ATTENTION_DETERMINISTIC"] == "1"
            warnings.warn("A warning of the script's own.", stacklevel=1)
        assert settings_now() == before


def inexact_on_the_last_rank(path):
    toy.train(path, loss=inexact_loss if rank() == 1 else toy.loss, max_steps=2, valid=None)


@pytest.mark.slow
def test_a_kernel_that_only_one_rank_runs_is_named(tmp_path):
    on_ranks(2, inexact_on_the_last_rank, tmp_path)
    assert KERNEL in rs.read(tmp_path).inexact_kernels[0]


@pytest.mark.parametrize("asked_of", ["the run", "torch"])
def test_the_strict_setting_refuses_it(tmp_path, asked_of):
    torch.use_deterministic_algorithms(asked_of == "torch")
    try:
        with raises("not_deterministic", KERNEL, "deterministic=True"):
            toy.train(tmp_path, run={"deterministic": asked_of == "the run" or None}, loss=inexact_loss)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_check_does_not_call_such_a_script_exact(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = f"import sys, {__name__} as test; test.toy.train(sys.argv[1], loss=test.inexact_loss, valid=None)"
    verdict = rs.testing.check([sys.executable, "-c", script, "{out}"], steps=3)
    assert not verdict.exact and not verdict.deterministic
    assert verdict.step == 1
    assert "cannot be promised" in verdict.message and KERNEL in verdict.message

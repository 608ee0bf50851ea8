"""What is read, compared and averaged as bytes, or in batches, is what torch gives tensor by tensor."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import resumable as rs
from resumable.storage.bundle import index, raw_reader, raw_tensor, tensor_file
from resumable.storage.bundle.compare import compare
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.writer import Part, collect, commit, hand_in
from resumable.tools.cli.export import export
from tests.support import toy

DTYPES = list(tensor_file.DTYPE_NAMES)
SHAPES = [(), (0, 3), (1,), (5, 7), (33,), (300,)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(raw_reader, "_BATCH_BYTES", 200)
    monkeypatch.setattr(raw_tensor, "_SLICE", 64)


def random_tensor(dtype, shape):
    values = torch.randn(shape, dtype=torch.complex64 if dtype.is_complex else None) * 9
    return values.to(dtype) if dtype.is_signed else values.abs().long().to(dtype)


def bytes_of(tensors):
    return {key: (each.dtype, each.shape, bytes(tensor_file.tensor_bytes(each))) for key, each in tensors.items()}


class EveryDtype(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.first = nn.Linear(3, 3, dtype=dtype)
        self.second = nn.Linear(3, 3, dtype=dtype)
        self.second.weight = self.first.weight
        for number, each in enumerate(DTYPES):
            for shape in SHAPES:
                self.register_buffer(f"buffer_{number}_{math.prod(shape)}_{len(shape)}", random_tensor(each, shape))

    def forward(self, batch):
        for buffer in self.buffers():
            buffer.copy_(random_tensor(buffer.dtype, buffer.shape))
        return self.second(self.first(batch))


def train(path, dtype=torch.float32, **setup):
    with rs.Run(path, device="cpu", seed=1, verbose=False) as run:
        data = rs.Loader(torch.randn(3, 3, dtype=dtype), batch_size=1)
        model = rs.Model(EveryDtype(dtype), **setup)
        run.fit(model, lambda net, batch: net(batch).square().mean(), train=data, save_every=1, keep_last=3)
    return rs.read(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_bit_pattern_has_torchs_value(dtype):
    patterns = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    expected = patterns.float()
    np.testing.assert_array_equal(tensor_file.to_raw(patterns).numbers(), expected.numpy())
    is_finite = expected.isfinite()
    finite = expected[is_finite].to(dtype)
    assert tensor_file.to_raw(finite).is_finite()
    assert not tensor_file.to_raw(torch.cat([finite.float(), expected[~is_finite][:1]]).to(dtype)).is_finite()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gaps_are_those_that_torch_computes(tmp_path, dtype):
    torch.manual_seed(0)
    one = {f"{number} {shape}": random_tensor(dtype, shape) for number in range(2) for shape in SHAPES}
    other = {key: random_tensor(dtype, each.shape) if key[0] == "1" else each for key, each in one.items()}
    rs.bundle.save(tmp_path / "one", one)
    rs.bundle.save(tmp_path / "other", other)
    expected = {}
    for key in one:
        ours, theirs = (each[key].to(torch.complex128 if dtype.is_complex else torch.float64) for each in (one, other))
        apart = (ours - theirs).abs()
        if apart.any():
            relative = apart.norm() / max(ours.norm(), theirs.norm())
            gap = (int(apart.count_nonzero()), apart.numel(), apart.max().item(), relative.item())
            expected[key] = pytest.approx(gap, rel=1e-12)
    assert compare(tmp_path / "one", tmp_path / "other") == (expected, {}, len(one))


def test_tensors_that_ranks_have_stored_in_parts(tmp_path):
    whole = {str(dtype): random_tensor(dtype, (5, 7)) for dtype in DTYPES}
    for rank in 2, 1, 0:
        shares = {key: Shard(each.reshape(-1), 0, (5, 7)).share(rank, 3) for key, each in whole.items()}
        receipt = Part(shares, rank).write(tmp_path)
        if rank:
            hand_in(tmp_path, rank, receipt)
    commit(tmp_path, collect(tmp_path, receipt, [0, 1, 2], 0, give_up=None), info={})
    bundle = raw_reader.RawBundle(tmp_path)
    read = {key: tensor_file.from_raw(raw) for (key,), raw in bundle.read_raw(dict(bundle.leaves())).items()}
    assert bytes_of(read) == bytes_of(whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("setup", [{}, {"average": 0.5}], ids=["plain", "moving average"])
def test_exports_and_means(tmp_path, dtype, setup):
    view = train(tmp_path / "run", dtype, **setup)
    for raw in False, True:
        export(str(view.path), tmp_path / "exported", raw=raw, force=True)
        tensor_file.write(tmp_path / "expected", view.weights(raw=raw))
        assert (tmp_path / "exported").read_bytes() == (tmp_path / "expected").read_bytes()

        outlines = [view.lazy_weights(step, raw=raw) for step in (3, 1, 2)]
        expected = {}
        for key in outlines[0]:
            newest, first, second = (outline[key][1]() for outline in outlines)
            wide = torch.complex128 if newest.is_complex() else torch.float64
            mean = (newest.to(wide) + first.to(wide) + second.to(wide)) / 3
            expected[key] = mean.to(newest.dtype) if newest.is_floating_point() or newest.is_complex() else newest
        means = view.weights([1, 2, 3], raw=raw)
        assert list(bytes_of(means).items()) == list(bytes_of(expected).items())
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in means.values())


def test_a_mean_lists_the_checkpoints_no_more_often_for_more_of_them(tmp_path, monkeypatch):
    view = train(tmp_path)
    listed = []
    list_names = index.list_names
    monkeypatch.setattr(index, "list_names", lambda folder: listed.append(folder) or list_names(folder))
    view.weights([1, 2])
    for_two = len(listed)
    view.weights([1, 2, 3])
    assert len(listed) == 2 * for_two > 0


@pytest.mark.slow
@pytest.mark.parametrize(("words", "exit_code"), [("export one file", 0), ("diff one other", 1)])
def test_commands_do_not_import_torch(tmp_path, words, exit_code):
    toy.train(tmp_path / "one", max_steps=2, model=lambda: rs.Model(toy.Net(), average=0.5))
    toy.train(tmp_path / "other", max_steps=2, run={"seed": 77})
    command = [sys.executable, "-X", "importtime", "-m", "resumable", *words.split()]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in job.stderr.splitlines()}
    assert job.returncode == exit_code
    assert "Traceback" not in job.stderr
    assert "numpy" in imported
    assert "torch" not in imported

"""Any state comes back from a bundle bit for bit, or is refused."""

import errno
import json
import os
import shutil
import tempfile
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import resumable as rs
from resumable.storage.bundle import safetensors_file, tensor_file, writer
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.reader import Bundle
from resumable.storage.checked_json import seal, unseal
from tests.support.errors import raises


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([*tensor_file.DTYPE_NAMES, torch.complex128]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    raw = torch.tensor(list(draw(st.binary(min_size=size, max_size=size))), dtype=torch.uint8)
    tensor = (raw > 127 if dtype == torch.bool else raw.view(dtype)).reshape(shape)
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


keys = (
    st.text(max_size=4)
    | st.sampled_from(["$", "__metadata__", "a.b", "a", "../x", "\ud800", np.int64(7), np.str_("")])
    | st.integers()
    | st.tuples(st.integers())
)
numpy_dtypes = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.unicode_string_dtypes()
floats = st.floats(allow_nan=False) | st.just(float("nan"))
leaves = (
    st.none() | st.booleans() | st.integers() | floats | st.text() | st.binary() | tensors()
    | st.sampled_from([torch.float16, torch.device("cpu"), Path("a/b"), torch.Size([2]), 1j, torch.eye(3).to_sparse()])
    | numpy_dtypes.flatmap(arrays.from_dtype)
    | arrays.arrays(numpy_dtypes, arrays.array_shapes(min_dims=0, min_side=0))
    | st.sets(st.integers() | st.text())
)  # fmt: skip
states = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.lists(inner).map(lambda items: deque(items, 50))
    | st.dictionaries(keys, inner) | st.dictionaries(keys, inner).map(OrderedDict)
    | st.dictionaries(keys, inner).map(lambda items: defaultdict(list, items))
    | st.lists(st.text()).map(Counter),
    max_leaves=12,
)  # fmt: skip


def spelled_out(value):
    """Types, order and bits, by other means than the code under test."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return "sparse", spelled_out(value.to_dense())
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, torch.cat([value.flatten()]).view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(spelled_out(key), spelled_out(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(spelled_out, value))
    return type(value), value if isinstance(value, set) else repr(value)


@given(states)
def test_any_state_comes_back_bit_for_bit(state):
    with tempfile.TemporaryDirectory() as folder:
        rs.bundle.save(folder, state)
        loaded = rs.bundle.load(folder)
    assert spelled_out(loaded) == spelled_out(state)
    assert rs.bundle.digest(loaded) == rs.bundle.digest(state)


def test_the_digest_sees_one_bit():
    states = [torch.tensor(0.0), torch.tensor(-0.0), torch.tensor([0.0]), torch.tensor(0, dtype=torch.int32), 0, 0.0]
    assert len(set(map(rs.bundle.digest, states))) == len(states)


def test_the_safetensors_library_reads_the_files(tmp_path):
    weights = {str(dtype): torch.arange(6).reshape(2, 3).to(dtype) for dtype in tensor_file.DTYPE_NAMES}
    weights |= {"scalar": torch.tensor(3.0), "empty": torch.empty(0, 2)}
    rs.bundle.save(tmp_path, {"model": weights})
    (path,) = tmp_path.glob("model.*.safetensors")
    read = safetensors.torch.load_file(path)
    assert spelled_out({name: read[name] for name in weights}) == spelled_out(weights)


def test_into_is_filled_in_place(tmp_path):
    state = {"a": torch.randn(3, 2), "b": [torch.randn(2)], "n": 3}
    into = {"a": torch.zeros(2, 3).T, "b": [torch.nn.Parameter(torch.zeros(2))]}
    rs.bundle.save(tmp_path, state)
    loaded = rs.bundle.load(tmp_path, into)
    assert loaded["a"] is into["a"] and loaded["n"] == 3
    assert torch.equal(into["a"], state["a"]) and torch.equal(into["b"][0], state["b"][0])


def test_into_that_does_not_fit_is_left_alone(tmp_path):
    rs.bundle.save(tmp_path, {"a": torch.ones(2), "b": torch.ones(2)})
    into = {"a": torch.zeros(2), "b": torch.zeros(3)}
    with raises("into_mismatch", "(3,)", "state['b']"):
        rs.bundle.load(tmp_path, into)
    assert not into["a"].any()


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    weight = torch.randn(100_000)
    rs.bundle.save(tmp_path, {"a": weight, "b": weight.detach()})
    loaded = rs.bundle.load(tmp_path)
    assert loaded["a"] is loaded["b"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * weight.nbytes


def test_a_large_state_spreads_over_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FILE_BYTES", 1000)
    state = {"model": {str(number): torch.randn(200) for number in range(10)}, "big": torch.randn(300_000)}
    rs.bundle.save(tmp_path, state)
    assert len(list(tmp_path.glob("model.*"))) == 5
    assert spelled_out(rs.bundle.load(tmp_path)) == spelled_out(state)


@given(st.lists(st.sampled_from([0, 1, 2, 2, 2, 5]), min_size=1, max_size=12), st.data())
def test_ranges_from_any_ranks_load_as_any_range(counts, data):
    whole = torch.arange(float(sum(counts)))
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(writer, "_FAN", 3):
        folder, ranks = Path(scratch), list(range(len(counts)))
        for rank in reversed(ranks):
            start = sum(counts[:rank])
            part = writer.Part({"w": Shard(whole[start : start + counts[rank]], start, whole.shape)}, rank)
            receipt = writer.collect(folder, part.write(folder), ranks, rank, threading.Event())
            writer.hand_in(folder, rank, receipt) if rank else writer.commit(folder, receipt, {})
        assert torch.equal(rs.bundle.load(folder)["w"], whole)
        start = data.draw(st.integers(0, len(whole)))
        wanted = Shard(torch.zeros(data.draw(st.integers(0, len(whole) - start))), start, tuple(whole.shape))
        Bundle(folder).load(into={"w": wanted})
        assert torch.equal(wanted.tensor, wanted.of(whole))
        if len(set(counts)) == 1:  # Equal ranges take one entry, however many ranks there are.
            assert len(json.loads((folder / "state.g0.json").read_text())["w"]["pieces"]) <= 1


def test_every_flipped_byte_and_every_truncation_is_noticed(tmp_path):
    rs.bundle.save(tmp_path, {"w": torch.ones(2), "n": 1})
    into = {"w": torch.zeros(2)}
    for path in list(tmp_path.iterdir()):
        sound = path.read_bytes()
        flips = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
        for damaged in [*flips, *(sound[:at] for at in range(len(sound))), sound + b" "]:
            path.write_bytes(damaged)
            with raises(rs.DamagedBundle, path.name):
                rs.bundle.load(tmp_path, into)
        path.write_bytes(sound)
    assert not into["w"].any()


def test_a_failed_save_leaves_the_old_bundle_and_a_good_one_replaces_it(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    rs.bundle.save(tmp_path, {"w": torch.zeros(2)})
    count = len(list(tmp_path.iterdir()))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda _: 1 / 0)
        rs.bundle.save(tmp_path, {"w": torch.ones(2)})
    assert rs.bundle.load(tmp_path)["w"].tolist() == [0, 0]
    rs.bundle.save(tmp_path, {"w": torch.ones(2)})
    assert rs.bundle.load(tmp_path)["w"].tolist() == [1, 1]
    assert len(list(tmp_path.iterdir())) == count and (tmp_path / "notes.txt").exists()


def test_every_file_is_on_the_disk_before_the_manifest_appears(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "manifest.json").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    rs.bundle.save(tmp_path, {"a": {"w": torch.ones(2)}, "b": {"w": torch.zeros(2)}})
    assert {(path.stat().st_ino, False) for path in [tmp_path, *tmp_path.iterdir()]} <= set(synced)
    assert synced[-1] == (tmp_path.stat().st_ino, True)


@pytest.mark.parametrize("value", [object(), len, torch.empty(2, device="meta"), np.array([None])])
def test_what_cannot_be_stored_is_named(tmp_path, value):
    with raises(rs.UnstorableState, "state['extra'][0]"):
        rs.bundle.save(tmp_path / "bundle", {"extra": [value]})
    assert not (tmp_path / "bundle").exists()


def test_state_that_contains_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with raises(rs.UnstorableState, "state[0][0]"):
        rs.bundle.save(tmp_path, loop)


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    rs.bundle.save(folder := tmp_path / "bundle", {"n": 1})
    shutil.copy(folder / "state.g0.json", tmp_path)
    record = json.loads(json.dumps(unseal((folder / "manifest.json").read_bytes())).replace("state.g0", "../state.g0"))
    (folder / "manifest.json").write_bytes(seal(record))
    with raises(rs.DamagedBundle, "../state.g0.json"):
        rs.bundle.load(folder)


@given(st.lists(st.integers(0, 20_000), max_size=5))
def test_tensors_of_any_size_cross_the_blocks_that_go_past_the_cache(sizes):
    state = {str(number): torch.randint(256, (size,), dtype=torch.uint8) for number, size in enumerate(sizes)}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(safetensors_file, "_BLOCK", 8192):
        record = tensor_file.write(path := Path(scratch, "file"), state)
        assert record == {"size": path.stat().st_size, "xxh3": xxhash.xxh3_64_hexdigest(path.read_bytes())}
        assert spelled_out(dict(sorted(safetensors.torch.load_file(path).items()))) == spelled_out(state)


@pytest.mark.parametrize("trouble", ["refused", "short"])
def test_a_file_system_that_does_not_take_direct_writes(tmp_path, monkeypatch, trouble):
    def reluctant(descriptor, block, real=os.write):
        if trouble == "refused":
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, block[:4096])

    state = {"w": torch.randn(1_700_000)}
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", reluctant)
        rs.bundle.save(tmp_path, state)
    assert spelled_out(rs.bundle.load(tmp_path)) == spelled_out(state)


def test_reading_one_tensor_at_a_time_parses_a_header_once(tmp_path):
    state = {str(number): torch.full((2,), number) for number in range(5)}
    rs.bundle.save(tmp_path, state)
    bundle = Bundle(tmp_path)
    with mock.patch.object(json, "loads", wraps=json.loads) as parse:
        assert spelled_out({key: bundle.load(key) for key in state}) == spelled_out(state)
    assert parse.call_count == 1

"""A save copies the state while training goes on, and holds it as it was."""

import copy
import json
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import resumable as rs
from resumable.devices.checksum import row_checksums
from resumable.devices.host_memory import HostMemory
from resumable.devices.traits import module_of, unused_memory
from resumable.lifecycle.state import shares
from resumable.storage.bundle import snapshot
from tests.devices import jobs
from tests.support import simulated_device, toy
from tests.support.constants import set_constant
from tests.support.devices import DEVICE
from tests.support.errors import all_fail
from tests.support.ranks import on_ranks, rank

pytestmark = pytest.mark.accelerator


def steps_of(run, model, count, **options):
    for step in run.steps(rs.Loader(jobs.rows([3] * count), batch_size=1), **options):
        yield step
        for batch in step:
            step.backward(jobs.masked_loss(model, batch))
        step.update()


@pytest.mark.parametrize("has_room", [True, False])
def test_writes_just_after_a_save_do_not_reach_it(tmp_path, monkeypatch, has_room):
    was_overwritten = threading.Event()
    staged = []
    finish = snapshot.Snapshot.finish

    def finish_late(self):
        staged.append(len(self._staged))
        assert was_overwritten.wait(60)
        finish(self)

    monkeypatch.setattr(snapshot.Snapshot, "finish", finish_late)
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 64)
    if not has_room:
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (0, 1))
    with jobs.open_run(tmp_path) as run:
        model, optimizer = run.prepare(jobs.model, jobs.sgd)
        tracked = run.track("counts", torch.arange(5, device=run.device))
        for step in steps_of(run, model, 3, save_every=2):
            if step.number == 3:
                live = [*model.parameters(), *(state["momentum_buffer"] for state in optimizer.state.values()), tracked]
                expected = [tensor.detach().clone() for tensor in live]
                for tensor in live:
                    tensor.data.zero_()
                was_overwritten.set()
    state = rs.read(tmp_path).state(2)
    momenta = [entries["momentum_buffer"] for entries in state["optimizer"]["state"].values()]
    saved = [*state["model"].values(), *momenta, state["tracked.counts"]]
    assert rs.bundle.digest(saved) == rs.bundle.digest(expected)
    assert bool(staged[0]) == has_room


def test_one_block_of_the_states_size_is_pinned_after_the_first_step(tmp_path, monkeypatch):
    blocks = []

    class Noted(HostMemory):
        def __init__(self, size, device):
            super().__init__(size, device)
            if size:
                blocks.append((run.progress.step, size, self.bytes.is_pinned()))

    monkeypatch.setattr(snapshot, "HostMemory", Noted)
    with jobs.open_run(tmp_path) as run:
        model, _ = run.prepare(jobs.model(width=12_000), jobs.sgd)
        list(steps_of(run, model, 6, save_every=3))
    state_bytes = 2 * sum(parameter.nbytes for parameter in model.parameters())
    ((step, size, is_pinned),) = blocks
    assert step == 1 and is_pinned
    assert state_bytes <= size < 1.01 * state_bytes


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_is_used_as_it_is():
    memory = HostMemory(1 << 20, torch.device("cuda", 0))
    twin = copy.copy(memory)
    twin._register_with_cuda(torch.device("cuda", 0))  # CUDA refuses to pin the same memory twice.
    assert not twin._is_registered
    assert torch.ones(2, device="cuda").sum() == 2
    memory.close()


def with_frozen_table():
    model = jobs.model()
    model[0].table = nn.Parameter(torch.rand(1 << 20), requires_grad=False)
    return model


def shared_files(path):
    return sorted(file.name for file in (path / "bundles" / "shared").iterdir())


def test_frozen_weights_are_written_again_only_when_they_change(tmp_path):
    for last_step in 2, 6:  # Also across a resume.
        with jobs.open_run(tmp_path) as run:
            model, _ = run.prepare(with_frozen_table, jobs.sgd)
            for step in steps_of(run, model, 6, save_every=1, keep_last=10, max_steps=last_step):
                if step.number == 5:
                    model[0].table.data[12_345] += 1  # No version counter sees this.
    assert len(shared_files(tmp_path)) == 2
    tables = [rs.read(tmp_path).weights(step)["0.table"] for step in (4, 5, 6)]
    assert (tables[0] != tables[1]).nonzero().tolist() == [[12_345]]
    assert torch.equal(tables[2], model[0].table.cpu())


@pytest.mark.simulated
def test_frozen_weights_go_to_the_host_once(tmp_path):
    before = simulated_device.bytes_copied_to_host()
    with jobs.open_run(tmp_path) as run:
        model, _ = run.prepare(with_frozen_table, jobs.sgd)
        list(steps_of(run, model, 5, save_every=1))
    assert 1 <= (simulated_device.bytes_copied_to_host() - before) / model[0].table.nbytes < 1.05


@settings(max_examples=40)
@given(st.integers(2, 40_000), st.integers(0, 3), st.data())
def test_a_checksum_sees_any_flipped_bit_and_any_swap(size, offset, data):
    values = torch.randint(256, (offset + size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
    first, second = (offset + data.draw(st.integers(0, size - 1)) for _ in range(2))
    flipped = values.clone()
    flipped[first] ^= 1 << data.draw(st.integers(0, 7))
    swapped = values.clone()
    swapped[[first, second]] = values[[second, first]]

    def checksums(tensor):
        return row_checksums(tensor.to(DEVICE)[offset:]).tolist()

    assert checksums(flipped) != checksums(values)
    assert (checksums(swapped) == checksums(values)) == torch.equal(swapped, values)


def train_in_shares(path, smallest_share, **options):
    set_constant(shares, "SMALLEST_SHARE", smallest_share)
    options = {"model": lambda: rs.Model(toy.Net(), average=0.9), "epochs": 1} | options
    toy.with_stops(toy.train, path, **options)


def train_with_and_without_shares(path):
    train_in_shares(path / "alone", 1 << 20)
    train_in_shares(path / "shared", 1, stop_at="every step")


def bytes_by_rank(path):
    manifest = json.loads(max(path.glob("bundles/step-*/manifest.json")).read_text())
    ranks = {}
    for name, record in manifest["files"].items():
        if name.endswith(".safetensors"):
            ranks[name.split("-")[-2]] = ranks.get(name.split("-")[-2], 0) + record["size"]
    return ranks


@pytest.mark.slow
@pytest.mark.device
def test_every_rank_writes_a_share_of_a_replicated_state(tmp_path):
    on_ranks(3, train_with_and_without_shares, tmp_path)
    assert toy.outcome(tmp_path / "shared") == toy.outcome(tmp_path / "alone")
    assert bytes_by_rank(tmp_path / "alone").keys() == {"r0"}
    assert bytes_by_rank(tmp_path / "shared").keys() == {"r0", "r1", "r2"}


@pytest.mark.device
@given(st.lists(st.integers(0, 50 << 20), min_size=1, max_size=60), st.integers(1, 16))
def test_no_rank_writes_more_than_another_by_over_one_parameter(sizes, ranks):
    writers = shares.choose_writers(dict(enumerate(sizes)), ranks)
    loads = [sum(sizes[name] for name in writers if writers[name] == rank) for rank in set(writers.values())]
    assert len(writers) == len(sizes) and max(writers.values()) < ranks
    assert max(loads) - min(loads) <= max(sizes)


def train_with_renamed_keys(path):
    def model():
        net = toy.Net()
        net.register_state_dict_post_hook(
            lambda net, entries, *_: entries.update({f"net.{key}": entries.pop(key) for key in list(entries)})
        )
        return rs.Model(net, average=0.9)

    train_in_shares(path, 1, model=model, max_steps=2, valid=None)


@pytest.mark.slow
@pytest.mark.device
def test_a_rank_that_writes_no_weights_still_writes_its_averages(tmp_path):
    on_ranks(2, train_with_renamed_keys, tmp_path)
    assert rs.read(tmp_path).state()["average"]["model"]["net.head.weight"].shape == (3, 7)


def train_with_other_weights_on_each_rank(path):
    set_constant(shares, "SMALLEST_SHARE", 1)
    with jobs.open_run(path) as run, pytest.warns(UserWarning, match="ranks hold different weights"):
        model, _ = run.prepare(jobs.model, jobs.sgd)
        for parameter in model.parameters():
            parameter.data += rank()
        list(steps_of(run, model, 4))
    return rs.bundle.digest(dict(model.state_dict()))


@pytest.mark.slow
@pytest.mark.device
def test_ranks_whose_weights_differ_save_no_mixture_of_them(tmp_path):
    first, second = on_ranks(2, train_with_other_weights_on_each_rank, tmp_path)
    assert rs.bundle.digest(dict(rs.read(tmp_path).weights())) == first != second


def forget_state_on_one_rank(path):
    set_constant(shares, "SMALLEST_SHARE", 1)
    with jobs.open_run(path) as run:
        model, optimizer = run.prepare(jobs.model, jobs.sgd)
        for step in run.steps(rs.Loader(jobs.rows([3] * 4), batch_size=1), save_every=1):
            for batch in step:
                step.backward(jobs.masked_loss(model, batch))
            step.update()
            if step.number == 2 and rank() == 1:
                optimizer.state.clear()


@pytest.mark.slow
@pytest.mark.device
def test_a_state_with_a_gap_is_never_committed(tmp_path):
    all_fail(2, ["ranks_differ", "momentum_buffer"], forget_state_on_one_rank, tmp_path)
    assert rs.read(tmp_path).bundles == ["step-00000001-start-1"]


class LateBuffer(toy.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, frames):
        if self.mean is None:
            self.mean = frames.mean(0)
        return super().forward(frames - self.mean)


def test_a_late_buffer_comes_back_to_the_device_beside_offloaded_weights(tmp_path):
    options = {"run": {"engine": rs.FSDP(offload=True)}, "model": LateBuffer, "valid": None, "epochs": 1}
    toy.train(tmp_path / "unbroken", **options)
    toy.with_stops(toy.train, tmp_path / "stopped", stop_at=2, **options)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


class OnlyOnDevice(torch.optim.AdamW):
    def step(self, closure=None):
        assert not any(parameter.is_cpu for group in self.param_groups for parameter in group["params"])
        return super().step(closure)


def test_fsdp_takes_an_optimizer_that_needs_the_device(tmp_path):
    toy.train(tmp_path, run={"engine": "fsdp"}, optimizer=lambda model: OnlyOnDevice(model.parameters()), max_steps=2)
    assert rs.read(tmp_path).progress.updates == 2


class WithOwnTotal(torch.optim.SGD):
    """As D-Adaptation's optimizers do, it keeps a tensor among its groups' values."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["total"] = group.get("total", 0) + group["params"][0].grad.sum(0)
        return super().step(closure)


def test_a_tensor_among_a_groups_values_comes_back_to_the_device(tmp_path):
    options = {"optimizer": lambda model: WithOwnTotal(model.parameters(), 0.1), "max_steps": 3}
    toy.train(tmp_path / "unbroken", **options)
    toy.with_stops(toy.train, tmp_path / "stopped", stop_at=2, **options)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


def test_a_limit_to_the_processs_memory_leaves_no_room_for_a_copy(monkeypatch):
    device = torch.device(DEVICE, 0)
    assert unused_memory(device) > 1 << 20
    monkeypatch.setattr(module_of(device), "get_per_process_memory_fraction", lambda device: 0.0, raising=False)
    assert unused_memory(device) == 0

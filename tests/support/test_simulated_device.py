"""The simulated device must catch what a GPU would. Where it can, a test also holds CUDA to the same rule."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support import devices, simulated_device
from tests.support.devices import DEVICE
from tests.support.ranks import KILLED, attempt, die, on_ranks, rank

pytestmark = pytest.mark.accelerator
simulated = pytest.mark.simulated


def ones(*shape):
    return torch.ones(shape or 3, device=DEVICE)


@simulated
def test_it_trains_to_the_cpus_bits():
    on_cpu = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))
    on_device = pickle.loads(pickle.dumps(copy.deepcopy(copy.deepcopy(on_cpu).to(DEVICE))))
    inputs = torch.randn(5, 2, 5)
    for model, device in (on_cpu, "cpu"), (on_device, DEVICE):
        (2 * model(inputs.to(device))).square().mean().backward()
        torch.optim.AdamW(model.parameters()).step()
    torch.testing.assert_close(on_device.cpu().state_dict(), on_cpu.state_dict(), rtol=0, atol=0)


def test_it_is_torchs_accelerator():
    assert torch.accelerator.current_accelerator().type == DEVICE
    torch.accelerator.set_device_index(0)
    assert torch.accelerator.current_device_index() == 0
    held = ones(1 << 20)
    assert torch.accelerator.max_memory_allocated() >= held.nbytes
    assert torch.accelerator.memory_reserved() >= held.nbytes
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free < total


def test_devices_do_not_mix():
    for mixing in lambda: ones() + torch.ones(3), lambda: torch.tensor(1.0).add_(ones().sum()):
        with pytest.raises(RuntimeError, match="same device"):
            mixing()
    with pytest.raises(TypeError):
        ones().numpy()
    assert (ones() * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


def test_the_device_has_its_own_generator():
    hosts_state = torch.get_rng_state()
    draws = []
    for seed in 1, 1, 2:
        torch.get_device_module(DEVICE).manual_seed(seed)
        draws.append(F.dropout(ones(99)).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), hosts_state)


def test_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        product = ones(2, 2) @ ones(2, 2)
        loss = F.mse_loss(product, product)
    assert (product.dtype, loss.dtype) == (torch.bfloat16, torch.float32)


def test_pinned_memory():
    assert not torch.ones(3).is_pinned()
    assert torch.ones(3).pin_memory().is_pinned()
    assert torch.empty(8, dtype=torch.uint8, pin_memory=True)[4:].view(torch.float32).is_pinned()
    for workers in 0, 1:
        (batch,) = torch.utils.data.DataLoader([1, 2], batch_size=2, num_workers=workers, pin_memory=True)
        assert batch.is_pinned()


WAITS = {
    "item": lambda tensor: tensor[0].item(),
    "tolist": lambda tensor: tensor.tolist(),
    "to the host": lambda tensor: tensor.cpu(),
    "to the device": lambda tensor: torch.tensor([1.0], device=DEVICE),
    "nonzero": lambda tensor: tensor.nonzero(),
    "mask": lambda tensor: tensor[tensor > 0],
    "stream": lambda tensor: torch.get_device_module(DEVICE).current_stream().synchronize(),
    "event": lambda tensor: torch.get_device_module(DEVICE).current_stream().record_event().synchronize(),
    "device": lambda tensor: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_listed_at_once_and_ends_earlier_copies(name):
    tensor = ones()
    with devices.waits() as found:
        on_host = (tensor + 1).to("cpu", non_blocking=True)
        assert not found
        WAITS[name](tensor)
        line = WAITS[name].__code__.co_firstlineno
        assert [place for _, place in found] == [f"tests/support/test_simulated_device.py:{line}"]
    assert on_host.tolist() == [2, 2, 2]


def test_waits_count_in_the_backward_pass_but_not_in_the_background():
    weight = ones().requires_grad_()
    weight.register_hook(lambda gradient: gradient * gradient[0].item())
    with devices.waits() as found, ThreadPoolExecutor() as background:
        background.submit(weight.tolist).result()
        assert not found
        weight.sum().backward()
    assert len(found) == 1


@simulated
def test_a_copy_to_the_host_lands_only_at_a_wait():
    tensor = ones()
    on_host = torch.zeros(3, pin_memory=True)
    copied_before = simulated_device.bytes_copied_to_host()
    on_host.copy_(tensor, non_blocking=True)
    copied = torch.sim.current_stream().record_event()
    tensor.add_(1)
    torch.sim.Stream().synchronize()
    assert on_host.tolist() == [0, 0, 0]
    with ThreadPoolExecutor() as background:
        background.submit(copied.synchronize).result()
    assert on_host.tolist() == [1, 1, 1]
    assert simulated_device.bytes_copied_to_host() - copied_before == 12


@simulated
@pytest.mark.parametrize(("waits", "expected"), [(True, 1), (False, 2)])
def test_overwriting_the_source_corrupts_a_copy_on_a_side_stream(waits, expected):
    tensor = ones(1)
    side = torch.sim.Stream()
    with torch.sim.stream(side):
        on_host = tensor.to("cpu", non_blocking=True)
    if waits:
        torch.sim.current_stream().wait_stream(side)
    tensor.add_(1)
    assert on_host.isnan()
    side.synchronize()
    assert on_host.item() == expected


@simulated
def test_a_copy_to_the_device_is_seen_only_by_streams_that_wait_for_it():
    side = torch.sim.Stream()
    with torch.sim.stream(side):
        first = torch.ones(1).pin_memory().to(DEVICE, non_blocking=True)
        second = torch.ones(1).pin_memory().to(DEVICE, non_blocking=True)
        doubled = 2 * first
    assert doubled.item() == 2
    assert second.isnan().item()
    side.record_event().wait()
    assert second.item() == 1


@simulated
def test_polling_an_event_ends():
    on_host = ones(1).to("cpu", non_blocking=True)
    event = torch.sim.current_stream().record_event()
    assert [event.query(), event.query(), on_host.item()] == [False, True, 1]


@simulated
def test_faults_on_demand(request):
    request.addfinalizer(lambda: simulated_device.fail_late(None))
    request.addfinalizer(lambda: simulated_device.refuse_float64(False))
    request.addfinalizer(lambda: simulated_device.set_free_memory(None))
    simulated_device.set_free_memory(5)
    assert torch.accelerator.get_memory_info()[0] == 5
    simulated_device.refuse_float64(True)
    for making in lambda: ones().double(), lambda: torch.ones(1).double().to(DEVICE, non_blocking=True):
        with pytest.raises(TypeError, match="float64"):
            making()
    simulated_device.fail_late("illegal memory access")
    tensor = ones() + 1
    for wait in WAITS.values():
        with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
            wait(tensor)


def labels(*shape):
    return torch.ones(shape, dtype=torch.long, device=DEVICE)


NOT_DETERMINISTIC = {
    "ctc_loss_backward": lambda images: F.ctc_loss(images[0].log_softmax(2), labels(4, 1), [2] * 4, [1] * 4),
    "nll_loss2d_forward": lambda images: F.cross_entropy(images[0], labels(2, 4)),
    "adaptive_avg_pool2d_backward": lambda images: F.adaptive_avg_pool2d(images, 3),
    "grid_sampler_2d_backward": lambda images: F.grid_sample(images, ones(1, 2, 2, 2), align_corners=False),
}


@contextlib.contextmanager
def deterministic(warn_only):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kernel", NOT_DETERMINISTIC)
def test_kernels_without_a_deterministic_form(kernel):
    def run():
        NOT_DETERMINISTIC[kernel](ones(1, 2, 4, 4).requires_grad_()).sum().backward()

    run()
    message = f"{kernel}.* does not have a deterministic implementation"
    with deterministic(warn_only=False), pytest.raises(RuntimeError, match=message):
        run()
    with deterministic(warn_only=True), pytest.warns(UserWarning, match=message):
        run()


def use_the_device():
    assert not torch.sim.is_initialized()
    with pytest.raises(RuntimeError, match="forked"):
        ones()


@simulated
def test_a_forked_child_cannot_use_the_device():
    ones()
    assert torch.sim.is_initialized()
    child = multiprocessing.get_context("fork").Process(target=use_the_device)
    child.start()
    child.join()
    assert child.exitcode == 0


def join(backend=None, seconds=60):
    dist.init_process_group(backend or dist.get_default_backend_for_device(DEVICE), timeout=timedelta(seconds=seconds))


def use_collectives(backend):
    join(backend)
    own = ones(2) + rank()
    gathered = ones(4)
    scattered = ones(1)
    exchanged = ones(2)
    with devices.waits() as found:
        dist.all_gather_single(gathered, own)
        dist.reduce_scatter_single(scattered, own)
        dist.all_to_all_single(exchanged, own)
        dist.all_reduce(own, async_op=True).wait()
        dist.barrier()
    assert not found
    names = [None, None]
    dist.all_gather_object(names, rank())
    dist.destroy_process_group()
    return gathered.tolist(), scattered.tolist(), exchanged.tolist(), own.tolist(), names


@simulated
@pytest.mark.parametrize("backend", ["strict", "gloo"])
def test_collectives(backend):
    assert on_ranks(2, use_collectives, backend) == 2 * [([1, 1, 2, 2], [3], [1, 2], [3, 3], [0, 1])]


def send_what_nccl_refuses():
    join()
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(3))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones(4)[::2])
    on_host = torch.ones(1)
    dist.all_reduce(on_host, group=dist.new_group(backend="gloo"))
    return on_host.item()


@simulated
def test_only_a_gloo_group_takes_the_hosts_tensors():
    assert on_ranks(2, send_what_nccl_refuses) == [2, 2]


def share_a_device():
    os.environ["SIMULATED_DEVICE_IS_SHARED"] = "1"
    join()
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(ones())


@simulated
def test_ranks_cannot_share_a_device():
    on_ranks(2, share_a_device)


def device_before_and_after_a_new_local_rank():
    before = torch.sim.get_device_properties(0).uuid
    os.environ["LOCAL_RANK"] = "0"
    return before, torch.sim.get_device_properties(0).uuid


@simulated
def test_each_rank_keeps_a_device_of_its_own():
    first, second = on_ranks(2, device_before_and_after_a_new_local_rank)
    assert first[0] == first[1] != second[0] == second[1]


def outlive_a_rank(way_out):
    join(seconds=3 if way_out == "timeout" else 600)
    dist.barrier()
    if rank() == 1:
        die()
    began = time.monotonic()
    work = dist.all_reduce(ones(), async_op=True)
    if way_out == "aborted":
        threading.Timer(1, dist.distributed_c10d._abort_process_group).start()
    with pytest.raises(dist.DistBackendError, match=way_out):
        work.wait()
    return time.monotonic() - began


@simulated
@pytest.mark.parametrize("way_out", ["timeout", "aborted"])
def test_a_dead_rank_leaves_the_others_hanging(way_out):
    waited, other = attempt(2, outlive_a_rank, way_out, timeout=30)
    assert other == KILLED
    assert waited >= 1


def leave_before_the_other_rank(marker, aborts):
    join()
    control = dist.new_group(backend="gloo")
    if rank() == 0 and aborts:
        dist.group.WORLD.abort()
        had_waited = marker.exists()
        dist.barrier(control)
        return had_waited
    if rank() == 1:
        dist.barrier(control) if aborts else time.sleep(0.5)
        marker.touch()
    if not aborts:
        dist.destroy_process_group()
    return marker.exists()


@simulated
@pytest.mark.parametrize("aborts", [False, True])
def test_leaving_waits_for_the_other_ranks_and_aborting_does_not(tmp_path, aborts):
    had_waited, _ = on_ranks(2, leave_before_the_other_rank, tmp_path / "rank 1 is leaving", aborts)
    assert had_waited != aborts

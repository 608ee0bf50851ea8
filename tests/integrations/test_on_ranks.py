"""Protected loops on several ranks."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import resumable as rs
from tests.integrations.test_loop_shapes import learn, protect, shuffled
from tests.support import protected
from tests.support.cases import exhaustive
from tests.support.errors import all_fail, assert_error
from tests.support.ranks import attempt, on_ranks, rank

pytestmark = pytest.mark.slow


def joined():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.Dropout(0.2), nn.Linear(64, 64), nn.Linear(64, 1))
    torch.manual_seed(rank())
    return model


def with_ddp(path, hook=None, sharded_optimizer=False, **options):
    run = protect(path)
    model = DistributedDataParallel(network(), bucket_cap_mb=0.01, **options)
    if hook:
        model.register_comm_hook(None, hook)
    if sharded_optimizer:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scores = []
    for _ in run.loop(range(2)):
        model.train()
        for batch in run.loop(shuffled()):
            run.log(loss=learn(model, optimizer, batch))
        scheduler.step()
        model.eval()
        with torch.no_grad():
            if rank() == 1:
                scores.append(sum(model.module(batch).sum() for batch in run.loop(shuffled())))
    return scores, model.state_dict()


def prove(script, folder, **options):
    joined()
    return protected.assert_exact(lambda path: script(path, **options), folder)


@pytest.mark.parametrize(
    "options",
    [
        exhaustive({"sharded_optimizer": True, "gradient_as_bucket_view": True}),
        exhaustive({"static_graph": True}),
        exhaustive({"find_unused_parameters": True}),
        exhaustive({"hook": fp16_compress_hook}),
    ],
    ids=lambda options: next(iter(options)),
)
def test_ddp_on_three_ranks(tmp_path, options):
    on_ranks(3, prove, with_ddp, tmp_path, **options)


def with_changing_buckets(folder):
    with mock.patch("resumable.lifecycle.state.script.group.settle_buckets"):
        prove(with_ddp, folder)


@pytest.mark.exhaustive
def test_ddp_would_not_be_exact_if_its_buckets_changed(tmp_path):
    assert_error(attempt(3, with_changing_buckets, tmp_path)[0], AssertionError)


def with_unreduced_gradients(path, mesh):
    run = protect(path)
    model = network()
    for layer in model[3], model:
        fully_shard(layer, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in run.loop(range(6)):
        model.set_requires_gradient_sync(step % 3 == 2)
        model(torch.randn(4, 2)).square().mean().backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return {name: parameter.full_tensor().detach() for name, parameter in model.named_parameters()}


def prove_sharded(folder, shape):
    joined()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    return prove(with_unreduced_gradients, folder, mesh=mesh)


@pytest.mark.parametrize(("ranks", "shape"), [(3, (3,)), exhaustive(4, (2, 2))])
def test_fully_shard_holds_gradients_back_and_is_read_whole(tmp_path, ranks, shape):
    weights = on_ranks(ranks, prove_sharded, tmp_path, shape)[0]
    stored = rs.read(tmp_path / "stopped").weights()
    assert protected.same({name: stored[name] for name in weights}, weights)


def uneven_work(path):
    run = protect(path)
    model = nn.Linear(1, 1)
    with torch.no_grad():
        model.weight += rank()
    optimizer = torch.optim.Adam(model.parameters())
    seen = []
    for _ in run.loop(range(2)):
        for number in run.loop(range(1 + 2 * rank())):
            seen.append((number, learn(model, optimizer, torch.rand(1))))
    for number in run.loop(range(3)):
        seen.append(number)
        if rank() == 1:
            break
    return seen, copy.deepcopy(model.state_dict())


def test_ranks_may_have_loops_of_other_lengths_and_models_of_their_own(tmp_path):
    (first, _), (second, _) = on_ranks(2, prove, uneven_work, tmp_path)
    assert (len(first), len(second)) == (5, 7)


def draw(path, seed):
    joined()
    if seed is not None:
        torch.manual_seed(seed + rank() * seed)
    run = protect(path)
    for batch in run.loop(shuffled(20)):
        return batch.tolist(), torch.rand(1).item()


@pytest.mark.parametrize(("seed", "are_same"), [(0, True), (1, False), exhaustive(None, False)])
def test_ranks_draw_the_same_numbers_only_if_the_script_seeds_them_alike(tmp_path, seed, are_same):
    first, second = on_ranks(2, draw, tmp_path, seed)
    assert [first[0] == second[0], first[1] == second[1]] == [are_same, are_same]


def start(path):
    with contextlib.suppress(SystemExit):
        joined()
        protected.launch(with_ddp, path, act=protected.stop_at(2))


def test_another_number_of_ranks_is_refused(tmp_path):
    on_ranks(2, start, tmp_path)
    all_fail(3, [rs.SettingsChanged, "ranks"], start, tmp_path)


def with_join(path):
    from torch.distributed.algorithms.join import Join

    joined()
    run = protect(path)
    model = DistributedDataParallel(nn.Linear(1, 1))
    with Join([model]):
        for _ in run.loop(range(2 + rank())):
            model(torch.ones(1)).sum().backward()


def test_join_is_refused_and_does_not_hang(tmp_path):
    all_fail(2, ["cannot_protect", "Join"], with_join, tmp_path)

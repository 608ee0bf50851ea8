"""The fixed and the dynamic batch sampler, without a run."""

import itertools
import json
import pickle
import tracemalloc
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from samplers import DistributedDynamicBatchSampler, StatefulDistributedSampler
from samplers.keys import derive_key
from samplers.permutation import permuted
from tests.support.errors import in_order, raises
from tests.support.ranks import on_ranks

seeds = st.integers(0, 2**64)
LENGTHS = [1 + index * 7 % 13 for index in range(60)]
BOTH = pytest.mark.parametrize(
    "make",
    [
        lambda **options: StatefulDistributedSampler(range(60), 4, **options),
        lambda **options: DistributedDynamicBatchSampler(LENGTHS, 30, **options),
    ],
    ids=["fixed", "dynamic"],
)


@st.composite
def families(draw):
    """(the number of samples, a function from rank to sampler, a test that a batch is within its limits)"""
    common = {"seed": draw(seeds), "shuffle": draw(st.booleans()), "num_replicas": draw(st.integers(1, 5))}
    if draw(st.booleans()):
        size, batch_size = draw(st.integers(1, 200)), draw(st.integers(1, 9))
        return (
            size,
            lambda rank: StatefulDistributedSampler(range(size), batch_size, rank=rank, **common),
            lambda batch: len(batch) <= batch_size,
        )
    lengths = draw(st.lists(st.integers(0, 50), min_size=1, max_size=200))
    budget, most = draw(st.integers(50, 300)), draw(st.none() | st.integers(1, 9))
    return (
        len(lengths),
        lambda rank: DistributedDynamicBatchSampler(lengths, budget, max_batch_size=most, rank=rank, **common),
        lambda batch: len(batch) * max(lengths[i] for i in batch) <= budget and len(batch) <= (most or 200),
    )


def flat(batches):
    return [int(index) for batch in batches for index in batch]


@given(st.integers(1, 20_000), seeds, st.data())
def test_any_slice_of_a_permutation_agrees_with_the_whole(size, seed, data):
    whole = permuted(size, derive_key(seed), 0, size)
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(permuted(size, derive_key(seed), start, stop), whole[start:stop])


@pytest.mark.parametrize("size", [10, 5000])
def test_every_sample_is_equally_likely_to_come_first(size):
    counts = Counter(int(permuted(size, derive_key(seed), 0, 1)[0]) * 10 // size for seed in range(3000))
    assert sum((counts[tenth] - 300) ** 2 / 300 for tenth in range(10)) < 27.9  # Chi-squared, 9 degrees, p = 0.001


@given(families(), st.integers(0, 5))
def test_ranks_get_equally_many_batches_and_each_sample_once(family, epoch):
    size, make, fits = family
    samplers = [make(rank) for rank in range(make(0).state_dict()["num_replicas"])]
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always")
        shares = [sampler.set_epoch(epoch) or list(sampler) for sampler in samplers]
    assert {len(share) for share in shares} == {len(samplers[0])}
    assert all(batch and fits(batch) for share in shares for batch in share)
    seen = flat(itertools.chain(*shares))
    assert len(seen) == len(set(seen)) and set(seen) <= set(range(size))
    assert size - len(seen) < len(samplers)
    assert bool(reports) == (len(seen) < size)
    assert all(str(report.message).startswith(f"{size - len(seen)} of {size} samples") for report in reports)


@pytest.mark.filterwarnings("ignore:.*left out")
@given(families(), st.integers(0, 5), st.data())
def test_a_saved_position_goes_on_where_it_was(family, epoch, data):
    make = family[1]
    first, second = make(0), make(0)
    first.set_epoch(epoch)
    whole = list(first)
    first.set_epoch(epoch)
    head = list(itertools.islice(first, data.draw(st.integers(0, len(whole)))))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    second.set_epoch(epoch)  # As at the top of any loop.
    assert head + list(second) == whole
    second.set_epoch(epoch + 1)
    assert len(list(second)) == len(whole)


@BOTH
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2, "prefetch_factor": 5}, {"num_workers": 1, "persistent_workers": True}]
)
def test_prefetched_batches_do_not_count_as_consumed(make, options):
    whole, seen, state = flat(make()), [], make().state_dict()
    for count in (3, 0, 1, 100):
        sampler = make()
        sampler.load_state_dict(state)
        seen += flat(itertools.islice(DataLoader(range(60), batch_sampler=sampler, **options), count))
        state = sampler.state_dict()
    assert seen == whole


@BOTH
def test_persistent_workers_follow_the_epochs(make):
    sampler, reference = make(), make()
    loader = DataLoader(range(60), batch_sampler=sampler, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        for done, (batch, expected) in enumerate(zip(loader, reference, strict=True), 1):
            assert (batch.tolist(), sampler.cur_step) == (expected, done)


@BOTH
def test_orders_of_other_seeds_and_epochs_are_unrelated(make):
    orders = set()
    for seed, epoch in itertools.product(range(4), repeat=2):
        sampler = make(seed=seed)
        sampler.set_epoch(epoch)
        orders.add(tuple(flat(sampler)))
    assert len(orders) == 16


@BOTH
def test_a_position_of_another_order_is_refused(make):
    with raises(ValueError, in_order("seed", 1, 2)):
        make(seed=2).load_state_dict(make(seed=1).state_dict())


@BOTH
def test_a_sampler_can_be_pickled_mid_epoch(make):
    sampler = make()
    next(iter(sampler))
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == sampler.state_dict()


def share_in_a_process_group():
    import torch.distributed as dist

    sampler = StatefulDistributedSampler(range(21), 4)
    dist.init_process_group("gloo")
    dist.barrier()  # Rank 0 hosts the store, so it must not end while the other rank is still connecting.
    return flat(sampler)


@pytest.mark.slow
def test_the_rank_comes_from_the_process_group():
    assert sorted(flat(on_ranks(2, share_in_a_process_group))) == list(range(21))


def test_drop_last_keeps_only_full_steps():
    sampler = StatefulDistributedSampler(range(23), 4, drop_last=True, num_replicas=2, rank=1)
    assert list(map(len, sampler)) == [4, 4]


def test_seeking_in_ten_billion_samples_builds_nothing():
    tracemalloc.start()
    sampler = StatefulDistributedSampler(range(10**10), 32, num_replicas=8, rank=3)
    sampler.set_epoch(7, len(sampler) * 9 // 10)
    assert len(set(next(iter(sampler)))) == 32
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_dynamic_batches_are_tight_alike_across_ranks_and_new_each_epoch():
    lengths = np.random.default_rng(0).lognormal(6, 0.7, 100_000).clip(50, 3000).astype(int)
    samplers = [DistributedDynamicBatchSampler(lengths, 20_000, num_replicas=2, rank=rank) for rank in range(2)]
    shares = [list(sampler) for sampler in samplers]
    costs = np.array([[len(batch) * lengths[batch].max() for batch in share] for share in shares])
    assert 1 - lengths.sum() / costs.sum() < 0.02
    assert costs.mean() > 0.9 * 20_000
    assert costs.min(0).sum() > 0.97 * costs.max(0).sum()
    samplers[0].set_epoch(1)
    assert not set(map(frozenset, samplers[0])) & set(map(frozenset, shares[0] + shares[1]))


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: DistributedDynamicBatchSampler([3, 99, 4], 10), "max_tokens"),
        (lambda: DistributedDynamicBatchSampler([3, 1.5], 10), "length"),
        (lambda: DistributedDynamicBatchSampler([3, float("nan")], 10), "length"),
        (lambda: DistributedDynamicBatchSampler([-3], 10), "length"),
        (lambda: DistributedDynamicBatchSampler(["a"], 10), "lengths"),
        (lambda: DistributedDynamicBatchSampler([], 10), "data ?set"),
        (lambda: StatefulDistributedSampler([], 1), "data ?set"),
        (lambda: StatefulDistributedSampler([1], 0), "batch_size"),
        (lambda: StatefulDistributedSampler([1], 1, num_replicas=2, rank=2), "rank"),
        (lambda: len(StatefulDistributedSampler([1], 1, num_replicas=2)), "num_replicas"),
        (lambda: StatefulDistributedSampler([1], 1).set_epoch(0, 2), "cur_step"),
    ],
)
def test_bad_arguments_are_named(make, argument):
    with pytest.raises(ValueError, match=argument):
        make()


@pytest.mark.parametrize("limit", [60, 500, 10**12])
def test_a_batch_size_limit_beyond_the_data_changes_nothing(limit):
    lengths = [1] * 40 + [400, 500, 600, 700, 800, 900, 1000] * 2
    for seed in range(20):
        batches = list(DistributedDynamicBatchSampler(lengths, 1000, max_batch_size=limit, seed=seed))
        assert max(len(batch) * max(lengths[index] for index in batch) for batch in batches) <= 1000
        assert batches == list(DistributedDynamicBatchSampler(lengths, 1000, seed=seed))

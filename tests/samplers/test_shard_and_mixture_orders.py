"""The orders in which shards and mixtures give their samples."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from samplers import Mixture, ShardSampler

SIZES = [5, 0, 9, 2, 7, 1, 8, 3, 6, 4]


@given(st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=9).filter(any), st.booleans(), st.data())
def test_the_shard_sampler(lengths, dynamic, data):
    width, window, epoch = (data.draw(st.integers(1, 4)) for _ in range(3))
    limits = {"max_tokens": 20, "lengths": lengths.__getitem__} if dynamic else {"batch_size": 3}
    sampler, flat = (
        ShardSampler(list(map(len, lengths)), window=window, **limits),
        [n for shard in lengths for n in shard],
    )
    steps = list(sampler.streams(1, epoch, width))
    batches = [batch for step in steps for batch in step]
    assert len(steps) == sampler.step_count(width) and all(len(step) == width for step in steps[:-1])
    assert sorted(index for batch in batches for index in batch) == list(range(len(flat)))
    assert all(len(batch) * max(flat[i] for i in batch) <= 20 if dynamic else len(batch) <= 3 for batch in batches)
    start = data.draw(st.integers(0, len(steps)))
    assert list(sampler.streams(1, epoch, width, start)) == steps[start:]
    for slot in range(width):  # A stream never comes back to a window.
        windows = [
            sampler.window_of[sampler.shard_of(i)[0]] for step in steps for b in step[slot : slot + 1] for i in b
        ]
        assert windows == sorted(windows, key=windows.index)


def test_the_order_of_shards_is_pinned():
    assert next(ShardSampler(SIZES, 3, window=2).streams(1, 2, 2, 1)) == [[4, 1], [44, 41, 20]]


def test_a_mixture_keeps_its_proportions_and_draws_without_replacement():
    mixture, drawn = Mixture([range(5), range(100, 10_100)], [3, 1], size=20), Counter()
    for epoch in range(7):
        mixture.set_epoch(epoch)
        drawn.update(mixture[index] for index in range(20))
    assert [drawn[index] for index in range(5)] == [21] * 5
    assert [count for index, count in drawn.items() if index >= 100] == [1] * 35

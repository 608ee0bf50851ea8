"""A step's size changes in mid-epoch, by a schedule or at a resume, and no sample is repeated or lost."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import resumable as rs
from resumable.data.step_plan import StepPlan
from resumable.data.step_sizes import MicroBatches
from resumable.distributed.seeding import Seeds
from samplers import DistributedDynamicBatchSampler, ShardSampler, StatefulDistributedSampler
from tests.support import sources, toy
from tests.support.errors import raises

SEEDS = Seeds(1, 2, 3, 4)


def length_of(index):
    return 1 + index * 5 % 7


def sampler_for(kind, counts, size):
    firsts = [0, *itertools.accumulate(counts)]
    lengths = list(map(length_of, range(firsts[-1])))
    if kind == "fixed":
        return StatefulDistributedSampler(lengths, size)
    if kind == "dynamic":
        return DistributedDynamicBatchSampler(lengths, 7 * size)
    if kind == "shards":
        return ShardSampler(counts, size, window=2)
    return ShardSampler(counts, max_tokens=7 * size, lengths=lambda n: lengths[firsts[n] : firsts[n + 1]], window=2)


schedules = st.dictionaries(st.integers(1, 12), st.integers(1, 5), max_size=3)
starts = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(1, 4), schedules), min_size=1, max_size=4)


@given(
    st.sampled_from(["fixed", "dynamic", "shards", "dynamic shards"]),
    st.lists(st.integers(1, 25), min_size=1, max_size=7),
    starts,
)
def test_any_changes_give_each_sample_once(kind, counts, starts):
    seen, layout = [], None
    for number, (steps, size, width, schedule) in enumerate(starts):
        plan = StepPlan(sampler_for(kind, counts, size), SEEDS, MicroBatches({0: width, **schedule}))
        if layout:
            assert plan.resume(layout, 0, len(seen), len(seen), is_changed=True) == len(seen)
        rest = list(plan.steps(len(seen)))
        assert len(rest) == plan.steps_until(1, len(seen))
        assert [step.is_last for step in rest] == [False] * (len(rest) - 1) + [True]
        assert list(plan.steps(len(seen) + len(rest) // 2)) == rest[len(rest) // 2 :]
        for batch in (batch for step in rest for batch in step.micro_batches):
            assert 0 < len(batch) * (max(map(length_of, batch)) if "dynamic" in kind else 7) <= 7 * size
        is_final = number == len(starts) - 1 or steps >= len(rest)
        seen += rest if is_final else rest[:steps]
        if is_final:
            break
        layout = plan.layouts.stored
    assert all(step.micro_batches for step in seen)
    assert sorted(index for step in seen for batch in step.micro_batches for index in batch) == list(range(sum(counts)))


@given(st.integers(12, 80), st.integers(1, 4), st.integers(1, 10), st.sampled_from([2, 3]))
def test_equal_shares_stay_equal_after_a_change(size, batch_size, change_at, ranks):
    sampler = StatefulDistributedSampler(range(size), batch_size)
    plan = StepPlan(sampler, SEEDS, MicroBatches({0: ranks, change_at: 2 * ranks}), ranks)
    steps = [step.micro_batches for step in plan.steps(0)]
    for step in steps:
        sizes = list(map(len, step))
        assert sizes and sizes == sizes[: len(sizes) // ranks] * ranks
    samples = [index for step in steps for batch in step for index in batch]
    assert size - ranks < len(samples) == len(set(samples))


def test_streams_of_shards_stay_in_their_windows_after_a_change():
    sampler = ShardSampler([100] * 40, 5, window=2)
    plan = StepPlan(sampler, SEEDS, MicroBatches({0: 1, 7: 3, 50: 4}))
    for slot in range(4):
        batches = [step.micro_batches[slot] for step in plan.steps(50) if len(step.micro_batches) > slot]
        windows = [sampler.window_of[sampler.shard_of(batch[0])[0]] for batch in batches]
        assert len(list(itertools.groupby(windows))) <= 20 // 4 + 2


@pytest.mark.parametrize("name", ["shuffled", "weighted", "tar", "plain"])
def test_a_schedule_in_a_run(tmp_path, files, name):
    def script(path, stop_at=None):
        make = sources.SOURCES[name]
        sources.train(path, lambda done: make(files, 0), None, stop_at, micro_batches={0: 1, 3: 3, 8: 2})

    script(tmp_path / "unbroken")
    toy.with_stops(script, tmp_path / "stopped", "every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    sources.assert_each_sample_once(tmp_path / "stopped")
    steps = sources.steps_of(tmp_path / "stopped")
    if name != "tar":  # There, a window's last batch may be short.
        assert list(map(len, steps)) == [2, 2, 2, 6, 6, 6, 2, 6, 4, 4, 4, 4, 4]
    if name != "plain":
        assert rs.read(tmp_path / "stopped").starts[-1]["total_steps"] == len(steps)
        for step, samples in enumerate(steps, 1):
            replayed = rs.replay(tmp_path / "stopped", step, sources.SOURCES[name](files, 0))
            assert sorted(index for each in replayed for index in each.samples) == samples


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (lambda files: sources.Numbers(), {}),
        (lambda files: sources.Numbers(), {"sampler": range(25, -1, -1)}),
        (lambda files: sources.shards(files, "parquet"), {}),
        (lambda files: sources.Plain(), {}),
        (lambda files: sources.Stateful(), {}),
    ],
)
def test_another_batch_size_takes_effect_at_the_resume(tmp_path, files, data, options):
    def loader(done):
        return rs.Loader(data(files), batch_size=1 if done < 3 else 3 if done < 5 else 2, **options)

    toy.with_stops(sources.train, tmp_path, loader, {"may_change": ["batch_size"]}, "every step")
    assert list(map(len, sources.steps_of(tmp_path)))[:7] == [2, 2, 2, 6, 6, 4, 4]
    sources.assert_each_sample_once(tmp_path)


@pytest.mark.parametrize(
    ("schedule", "error"), [({5: 2}, "bad_micro_batches"), ({0: 0}, ValueError), ({0: 1, -1: 1}, ValueError)]
)
def test_a_bad_schedule_is_refused(tmp_path, schedule, error):
    with raises(error, "micro_batches"):
        toy.train(tmp_path, micro_batches=schedule)

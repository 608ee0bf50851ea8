"""The group over which ranks tell each other metrics, requests and errors."""

import socket
from unittest import mock

import pytest
import torch.distributed as dist

import resumable as rs
from resumable.distributed import rendezvous
from resumable.distributed.metric_reduction import MetricReducer
from resumable.distributed.rendezvous import Host
from tests.support import toy
from tests.support.constants import set_constant, several_buckets
from tests.support.errors import all_fail, raises
from tests.support.ranks import on_ranks, rank, wait_until


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ([Host("a", False), Host("a", False)], True),
        ([Host("a", True), Host("b", True)], True),
        ([Host("a", True), Host("b", False)], False),
    ],
)
def test_gloo_needs_one_machine_or_an_address_for_each(hosts, expected):
    assert rendezvous.gloo_can_connect(hosts) == expected


@pytest.mark.parametrize(
    ("address", "interface", "expected"),
    [("127.0.1.1", "", False), ("127.0.1.1", "eth0", True), ("10.0.0.7", "", True)],
)
def test_a_host_name_on_the_loopback_address_reaches_nobody(monkeypatch, address, interface, expected):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: address)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    assert rendezvous.this_host().is_reachable == expected


def train_in_small_buckets(path, is_reachable=True, **options):
    set_constant(rendezvous, "this_host", lambda: Host(f"node{rank()}", is_reachable))
    with several_buckets(64), mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        toy.with_stops(toy.train, path, stop_at=4, epochs=1, **options)
    return new_group.call_count


@pytest.mark.slow
def test_without_gloo_the_default_group_does_both_jobs(tmp_path):
    """Rank 2 is idle, and so sends no bucket during a backward pass."""
    assert on_ranks(3, train_in_small_buckets, tmp_path / "with") == [1, 1, 1]
    assert on_ranks(3, train_in_small_buckets, tmp_path / "without", is_reachable=False) == [0, 0, 0]
    assert toy.outcome(tmp_path / "with") == toy.outcome(tmp_path / "without")


def reductions_before_each_meeting(path):
    counts = []
    meet = MetricReducer.meet

    def counting(*arguments, **options):
        counts.append(all_reduce.call_count)
        return meet(*arguments, **options)

    set_constant(MetricReducer, "meet", counting)
    with several_buckets(64), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        toy.train(path, micro_batches=1, max_steps=2, valid=None)
    return counts


@pytest.mark.slow
def test_no_rank_waits_at_a_meeting_while_another_waits_for_its_gradients(tmp_path):
    busy, idle = on_ranks(2, reductions_before_each_meeting, tmp_path)
    assert busy[0] > 0
    assert idle == busy


def fail_in_the_second_run(path):
    with toy.open_run(path / "first") as first:
        first.fit(toy.Net(), toy.loss, train=toy.loader(), max_steps=1)

    def fail(run):
        if rank() == 1 and run.progress.step == 2:
            raise ValueError("a bad batch")

    with pytest.raises((ValueError, rs.ResumableError), match="a bad batch"):
        toy.train(path / "second", before=fail)
    # The rank that has failed stays alive until the other has heard of it.
    (path / f"rank-{rank()}-knows").touch()
    wait_until((path / "rank-0-knows").exists, timeout=30)
    return first.progress.step


@pytest.mark.slow
def test_an_earlier_run_keeps_no_rank_from_hearing_of_a_failure(tmp_path):
    assert on_ranks(2, fail_in_the_second_run, tmp_path) == [1, 1]


def count_meetings(path):
    meetings = []
    meet = MetricReducer.meet

    def counting(reducer, occasion, step, *arguments, **options):
        meetings.append(step)
        return meet(reducer, occasion, step, *arguments, **options)

    set_constant(MetricReducer, "meet", counting)
    toy.train(path, max_steps=3, valid=None)
    return meetings


@pytest.mark.slow
def test_the_ranks_meet_once_in_each_step_of_fit(tmp_path):
    assert on_ranks(2, count_meetings, tmp_path) == [[1, 2, 3]] * 2


def uniform_loop(path, end_of_step):
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), uniform=True, max_steps=3):
            for batch in step:
                step.backward(toy.loss(model, batch))
            end_of_step(step)


def test_logging_after_the_promised_end_of_a_step_is_refused(tmp_path):
    def end_of_step(step):
        step.update(ends_step=True)
        step.log("late", 1.0)

    with raises("step_has_ended", "late", "ends_step"):
        uniform_loop(tmp_path, end_of_step)


def one_rank_promises(step):
    step.update(ends_step=rank() == 0)


def one_rank_updates(step):
    if rank() == 0:
        step.update(ends_step=True)


@pytest.mark.slow
@pytest.mark.parametrize("end_of_step", [one_rank_promises, one_rank_updates])
def test_ranks_that_end_a_step_differently_get_an_error(tmp_path, end_of_step):
    all_fail(2, ["ranks_out_of_sync", "ends_step=True"], uniform_loop, tmp_path, end_of_step, timeout=30)

"""The sockets over which the ranks of one machine meet."""

import math
import os
import signal
import socket
import sys
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist

from resumable.distributed import local_sockets, rendezvous
from resumable.distributed.groups import groups
from resumable.distributed.local_sockets import LARGEST_MESSAGE, LocalSockets
from resumable.distributed.process_group import World
from resumable.distributed.rendezvous import Host
from resumable.distributed.signals import Signals
from tests.support import toy
from tests.support.constants import set_constant
from tests.support.errors import all_fail
from tests.support.ranks import on_ranks, rank, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the ranks meet over gloo")


@pytest.fixture
def rank_0_and_its_peer():
    own, peer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    own.settimeout(20)
    with own, peer:
        yield LocalSockets([None, own]), own, peer


def test_a_late_answer_is_not_taken_for_that_of_the_next_meeting(rank_0_and_its_peer):
    sockets, own, peer = rank_0_and_its_peer
    own.settimeout(0.01)
    with pytest.raises(dist.DistNetworkError, match="timed out"):
        sockets.exchange(b"1")
    with pytest.raises(BrokenPipeError):
        peer.send(b"1")
    with pytest.raises(dist.DistNetworkError):
        sockets.exchange(b"2")


def test_the_watchdog_cannot_interrupt_a_meeting(rank_0_and_its_peer):
    sockets, _, peer = rank_0_and_its_peer
    signals = Signals()
    events = []

    def interrupt_and_answer():
        peer.recv(1)
        signals.interrupt(lambda: events.append("interrupted"))
        time.sleep(0.2)
        events.append("answered")
        peer.send(b"1")

    thread = threading.Thread(target=interrupt_and_answer)
    signals.install()
    try:
        thread.start()
        assert sockets.exchange(b"0") == [b"0", b"1"]
    finally:
        signals.restore()
        thread.join()
    assert events == ["answered", "interrupted"]


def test_a_process_that_is_no_rank_is_not_let_in():
    callers = []

    def gather(value):
        if isinstance(value, bytes):  # The address, which this process calls in rank 1's place.
            callers.append(local_sockets._call(value))
        return [value, value]

    assert local_sockets.connect(0, [os.getppid(), os.getppid()], gather, timeout=1) is None
    with callers[0] as caller:
        assert caller.recv(1) == b""


def row_of(number, length):
    return [number + 0.1, -math.inf, 2.0**53 - 1, *range(length - 3)]


def collectives_for_rows(obstacle=None):
    """For the longest row that the sockets take and for a longer one, how many collectives of gloo it has needed."""
    if obstacle == "other machines":
        set_constant(rendezvous, "this_host", lambda: Host(f"node{rank()}", True))
    elif obstacle and rank() == 1:
        set_constant(socket.socket, obstacle, mock.Mock(side_effect=PermissionError))
    world = World("cpu", timeout=20)
    counts = []
    for length in LARGEST_MESSAGE // 8, LARGEST_MESSAGE // 8 + 1:
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
            for _ in range(3):
                rows = world.gather_numbers(row_of(rank(), length))
                assert rows == [row_of(number, length) for number in range(world.size)]
        counts.append(collective.call_count)
    return counts


@pytest.mark.slow
def test_short_rows_need_no_collective_on_one_machine():
    assert on_ranks(3, collectives_for_rows) == [[0, 3]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["other machines", "bind", "connect", "accept"])
def test_all_ranks_take_gloo_if_one_cannot_use_the_sockets(obstacle):
    assert on_ranks(3, collectives_for_rows, obstacle) == [[3, 3]] * 3


def rows_of_different_lengths():
    World("cpu", timeout=20).gather_numbers([0.0] * (1 + rank()))


@pytest.mark.slow
def test_rows_of_different_lengths_mean_that_the_ranks_are_out_of_sync():
    all_fail(2, ["ranks_out_of_sync", "[8, 16]"], rows_of_different_lengths)


def collectives_for_values():
    world = World("cpu", timeout=20)
    counts = []
    for values in [None, b"too large"], [{"a": 1}, bytes(LARGEST_MESSAGE)]:
        with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as collective:
            assert world.gather_small(values[rank()]) == values
        counts.append(collective.call_count)
    return counts


@pytest.mark.slow
def test_values_go_over_gloo_only_if_one_is_large():
    assert on_ranks(2, collectives_for_values) == [[0, 1]] * 2


def train(path, has_sockets):
    if not has_sockets:
        set_constant(local_sockets, "connect", lambda *_: None)
    toy.with_stops(toy.train, path, stop_at=4, epochs=1)
    return groups.local is not None


@pytest.mark.slow
def test_a_run_has_the_same_bits_either_way(tmp_path):
    assert on_ranks(2, train, tmp_path / "sockets", has_sockets=True) == [True, True]
    assert on_ranks(2, train, tmp_path / "gloo", has_sockets=False) == [False, False]
    assert toy.outcome(tmp_path / "sockets") == toy.outcome(tmp_path / "gloo")


def leave_beside_a_fork(folder):
    world = World("cpu", timeout=20)
    if world.rank == 0:
        with pytest.raises(dist.DistNetworkError) as caught:
            world.share(1)
        (folder / "heard").touch()
        return str(caught.value)
    if not (fork := os.fork()):
        time.sleep(60)
        os._exit(0)
    world.leave()
    wait_until((folder / "heard").exists)
    os.kill(fork, signal.SIGKILL)
    return None


@pytest.mark.slow
def test_a_rank_that_leaves_wakes_those_at_a_meeting_although_its_fork_lives(tmp_path):
    message, _ = on_ranks(2, leave_beside_a_fork, tmp_path)
    assert "timed out" not in message

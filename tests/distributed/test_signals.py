import os
import signal
import time

import pytest

from resumable.distributed.signals import ENDING, noting_signals
from tests.support import toy
from tests.support.ranks import attempt, rank, wait_until


def test_signals_are_noted_and_the_handlers_come_back_after_an_error():
    before = [signal.getsignal(number) for number in ENDING]
    with pytest.raises(KeyError), noting_signals() as received:
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
        raise KeyError
    assert received == [signal.SIGUSR1, signal.SIGTERM]
    assert [signal.getsignal(number) for number in ENDING] == before


@pytest.mark.parametrize(("even_if_ignored", "expected"), [(False, []), (True, [signal.SIGHUP])])
def test_an_ignored_signal_is_noted_only_on_request(even_if_ignored, expected):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with noting_signals([signal.SIGHUP], even_if_ignored=even_if_ignored) as received:
            signal.raise_signal(signal.SIGHUP)
        assert received == expected
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


def wait_for_rank_0_to_leave(path):
    with toy.open_run(path) as run:
        if rank() == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)
        wait_until(lambda: not list((path / "claims").glob("0*")))
        run.prepare(toy.Net)


@pytest.mark.slow
def test_a_rank_learns_of_a_preemption_before_the_first_step_also_when_rank_0_is_gone(tmp_path):
    assert [getattr(result, "code", result) for result in attempt(2, wait_for_rank_0_to_leave, tmp_path)] == [75, 75]

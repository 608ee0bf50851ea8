import signal

import pytest

from resumable.distributed.signals import ENDING, noting_signals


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

"""Faults for a run to recover from."""

import itertools
from unittest import mock

from resumable.lifecycle.checkpointer import Checkpointer
from resumable.lifecycle.recovery.recovery import Recovery
from tests.support.ranks import rank


def without_rescue():
    """A context in which an error loses the steps since the last save, as a kill of all ranks does."""
    return mock.patch.object(Recovery, "rescue", lambda *_: None)


def commit_each_save_at_once():
    """For the rest of the process, so that no rank dies, by chance, while the best checkpoint is being written."""
    save = Checkpointer.save

    def save_and_wait(self, *arguments, **options):
        save(self, *arguments, **options)
        self.wait()

    Checkpointer.save = save_and_wait


class Fault(Exception):
    """An error of the script's own."""


def fail():
    raise Fault


class Once:
    """Calls `act` at the `number`th call, on one rank. The run does not look into it, as it belongs to one launch."""

    __slots__ = ("_call",)

    def __init__(self, number, act=fail, on_rank=0):
        calls = itertools.count(1)
        self._call = mock.Mock(side_effect=lambda: next(calls) == number and rank() == on_rank and act())

    def __call__(self, *_):
        return self._call()


def never(*_):
    return None

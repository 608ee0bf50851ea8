"""How a loader reaches the run that it works for, which a protected script's loaders are never told of."""

import contextlib
import enum
import os
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from resumable.data.omissions import BadSampleRecords, Omissions, StandIns


class Mishap(enum.Enum):
    """What has gone wrong in loading, without ending the run. Each value names several of them."""

    WORKER_REPLACED = "loader workers were replaced"
    READ_AGAIN = "batches had a read that had to be repeated"
    LEFT_OUT = "samples were left out"


class Supervisor(NamedTuple):
    """What a run offers its loaders.

    Args:
        note: Tells the user of a mishap, in a whole sentence.
        bad_samples: Its record of the samples that it leaves out.
    """

    note: Callable[[Mishap, str], None]
    bad_samples: BadSampleRecords


_open_runs: list[Supervisor] = []  # The innermost is last.
os.register_at_fork(after_in_child=_open_runs.clear)


@contextlib.contextmanager
def supervised_by(supervisor: Supervisor) -> Iterator[None]:
    """Make this process's loaders turn to a `supervisor` until the block ends."""
    _open_runs.append(supervisor)
    try:
        yield
    finally:
        _open_runs[:] = [each for each in _open_runs if each is not supervisor]


def omissions(data: str, occasion: int = 0, stand_ins: StandIns | None = None) -> Omissions | None:
    """The open run's `Omissions` for a pass, with this `data`, `occasion` and `stand_ins`. None outside a run."""
    return Omissions(_open_runs[-1].bad_samples, data, occasion, stand_ins) if _open_runs else None


def note(mishap: Mishap, text: str) -> None:
    """Tell the user the `text` about a `mishap`. Outside a run, it is a warning."""
    if _open_runs:
        _open_runs[-1].note(mishap, text)
    else:
        warnings.warn(text, stacklevel=2)

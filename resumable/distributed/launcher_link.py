"""What a rank and `resumable run` tell each other. Under any other launcher, all of this does nothing.

The launcher speaks through environment variables. A rank answers in a small file, which outlives it when it is killed.
"""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from resumable.errors import ResumableError

REPORT_FILE = "RESUMABLE_REPORT_FILE"
MUST_RESUME = "RESUMABLE_MUST_RESUME"  # "1" if an earlier start has opened the run.
RANKS_MAY_VARY = "RESUMABLE_RANKS_MAY_VARY"  # "1" if starts can have different numbers of ranks.

# Each report overwrites the last in one write, so all are equally long.
_REPORT_BYTES = 256
# The kinds of error that only say that some other rank has failed.
_CONSEQUENCES = ("rank_lost", "other_rank_failed")
# The kinds that a restart would meet again. After "fenced", it would also take the run from its new owner.
_FINAL_KINDS = (
    "cannot_repeat_step",
    "damaged_bundle",
    "diverged",
    "fenced",
    "newer_format",
    "ranks_may_vary",
    "run_exists",
    "settings_changed",
    "too_many_bad_samples",
    "unknown_score",
    "unstorable_state",
)
# Before a start's first step, these are slips in the script. Later they may come from one odd sample.
_TYPOS = (SyntaxError, NameError, ImportError, AttributeError, TypeError)


@dataclass
class Report:
    """How far a rank has come.

    Args:
        pid: The process that reports, which a shell script may have started. 0 if none has.
        runs: How many runs it has opened. The steps below are those of the last.
        first_step: The step that the run has resumed from.
        step: Its last finished step.
        has_steps: Whether this process has finished a step of any run, and so may have something to save.
        is_final: Whether it has met an error that no restart can mend.
        is_bystander: Whether its error only says that another rank has failed.
        has_rescued: Whether it has saved the last finished step after a failure, so that no other rank needs to.
    """

    pid: int = 0
    runs: int = 0
    first_step: int = 0
    step: int = 0
    has_steps: bool = False
    is_final: bool = False
    is_bystander: bool = False
    has_rescued: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the report in the file at `path`, or an empty one if the rank has made none."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError):
            return cls()


_own = Report()
# Each is called after every report.
listeners: list[Callable[[], None]] = []


def report_opening(step: int) -> None:
    """Tell the launcher that a run has been opened, and goes on from `step`."""
    _own.runs += 1
    _own.first_step = step
    _own.step = step
    _own.is_final = False  # The script has caught any earlier run's error.
    _own.is_bystander = False
    _own.has_rescued = False
    _send()


def report_step(step: int) -> None:
    """Tell the launcher that `step` is finished."""
    _own.step = step
    _own.has_steps = True
    _send()


def report_rescue() -> None:
    """Tell the launcher that the last finished step has been saved after a failure."""
    _own.has_rescued = True
    _send()


def report_error(error: BaseException | None) -> None:
    """Tell the launcher what sort of `error` is ending the run or the script, if any is."""
    kind = error.kind if isinstance(error, ResumableError) else None
    is_typo = isinstance(error, _TYPOS) and not _own.has_steps
    _own.is_final |= is_typo or kind in _FINAL_KINDS
    _own.is_bystander |= kind in _CONSEQUENCES
    _send()


def require_same_bits_on_any_ranks(is_allowed: bool) -> None:
    """Refuse a run whose bits depend on the number of ranks, if the launcher may change that number.

    Args:
        is_allowed: Whether the bits do not depend on it, or the user has accepted that they do.
    """
    if os.environ.get(RANKS_MAY_VARY) == "1" and not is_allowed:
        raise ResumableError(
            "The launcher may go on with another number of ranks when a node leaves or joins, and this run would then "
            'end on other bits. Pass engine="elastic"; or give `resumable run` one number for --nnodes and the same '
            '--nproc-per-node everywhere; or accept other bits with may_change=["ranks"].',
            kind="ranks_may_vary",
        )


def _send() -> None:
    path = os.environ.get(REPORT_FILE)
    if not path:
        return
    _own.pid = os.getpid()
    line = json.dumps(vars(_own)).encode().ljust(_REPORT_BYTES)
    with contextlib.suppress(OSError):  # A full disk, or a container that does not see the file, must not end the run.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, line)
        finally:
            os.close(descriptor)
        for listener in listeners:
            listener()

"""This node's ranks during one start: passing on signals, and ending those that outstay a failure."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from resumable.distributed.launcher_link import Report
from resumable.errors import EXIT_PREEMPTED
from resumable.tools.launcher.children import Children
from resumable.tools.launcher.restart_policy import RankEnding

# Once a start is over, a rank that has finished no step has nothing to save. It gets this long to show its own error,
# then SIGTERM, and as long again. A rank that SIGSTOP has frozen gets this long too.
_BRIEF_SECONDS = 2.0
# How long a killed rank may take to end. One that is stuck in a driver never does.
_DYING_SECONDS = 60.0


@dataclass
class _Rank:
    number: int
    group: int
    pid: int  # The group's leader, or the run's process once a signal has ended a shell around it.
    report_file: Path
    ending: RankEnding | None = None
    is_terminated: bool = False
    killed_at: float | None = None


class LocalRanks:
    """Watches the ranks. When one fails, the others are left in peace, as they save the last finished step.

    Args:
        children: Owns their processes.
        say: Shows a line to the user.

    Attributes:
        were_asked: Whether `ask_to_end` has been called.
    """

    def __init__(self, children: Children, say: Callable[[str], None]) -> None:
        self.were_asked = False
        self._children = children
        self._say = say
        self._ranks: list[_Rank] = []
        self._signals_sent: set[int] = set()
        self._over_since: float | None = None
        self._deadline = float("inf")
        self._frozen_since: dict[int, float] = {}

    def add(self, number: int, pid: int, report_file: Path) -> None:
        """Watch the rank with this `number`, whose process is `pid` and which reports to `report_file`."""
        self._ranks.append(_Rank(number, pid, pid, report_file))

    @property
    def endings(self) -> list[RankEnding]:
        """Of the ranks that have ended."""
        return [rank.ending for rank in self._ranks if rank.ending]

    @property
    def have_ended(self) -> bool:
        """Whether all have ended."""
        return not self._running

    @property
    def has_failure(self) -> bool:
        """Whether one has ended in any other way than by finishing or by a preemption."""
        return any(ending.code not in (0, EXIT_PREEMPTED) and not ending.is_by_signal for ending in self.endings)

    @property
    def has_rescue(self) -> bool:
        """Whether one has ended after saving the last finished step."""
        return any(ending.report.has_rescued for ending in self.endings)

    def pass_on(self, number: int) -> None:
        """Send them the signal `number`, which the launcher has got. It starts no timer."""
        self._signals_sent.add(number)
        for rank in self._running:
            self._children.signal_group(rank.group, number)
            self._children.signal_group(rank.group, signal.SIGCONT)  # A frozen rank would never see it.

    def ask_to_end(self) -> None:
        """Make them save and exit, for a reason of the launcher's own."""
        self.were_asked = True
        for rank in self._running:
            self._terminate(rank)

    def note_start_is_over(self, patience: float) -> None:
        """Give the ranks that have something to save `patience` seconds from now to end, unless they have less."""
        now = time.monotonic()
        self._over_since = self._over_since or now
        self._deadline = min(self._deadline, now + patience)

    def update(self) -> None:
        """Note which ranks have ended, and end those whose time is up."""
        for rank in self._running:
            self._note_exit(rank)
        now = time.monotonic()
        for rank in self._running:
            if rank.killed_at is None:
                self._enforce_time(rank, now)
            elif now > rank.killed_at + _DYING_SECONDS:
                self._say(f"Rank {rank.number} (process {rank.pid}) does not end, although it was killed.")
                self._end(rank, -signal.SIGKILL, time.time())

    def close(self) -> None:
        """Kill whatever the ranks have left running."""
        for rank in self._ranks:
            self._children.end_group(rank.group)

    @property
    def _running(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not rank.ending]

    def _note_exit(self, rank: _Rank) -> None:
        ended = self._children.exits.get(rank.pid)
        if not ended:
            return
        reporter = Report.read(rank.report_file).pid
        is_by_our_signal = -ended.code in self._signals_sent or (rank.is_terminated and -ended.code == signal.SIGTERM)
        if is_by_our_signal and reporter != rank.pid and self._is_adopted(reporter, rank.group):
            rank.pid = reporter  # A shell script dies of the signal at once, while the run in it is still saving.
            self._note_exit(rank)
        else:
            self._end(rank, *ended)
            if ended.code < 0 and not is_by_our_signal:  # Its forks may hold connections, on which the others wait.
                self._children.signal_group(rank.group, signal.SIGKILL)

    def _is_adopted(self, pid: int, group: int) -> bool:
        if not (pid and self._children.adopts_orphans):
            return False
        try:
            return pid in self._children.exits or os.getpgid(pid) == group
        except ProcessLookupError:
            return False

    def _end(self, rank: _Rank, code: int, moment: float) -> None:
        rank.ending = RankEnding(
            rank=rank.number,
            code=code,
            time=moment,
            report=Report.read(rank.report_file),
            is_by_launcher=rank.killed_at is not None or (rank.is_terminated and code == -signal.SIGTERM),
            is_by_signal=-code in self._signals_sent,
            was_asked=rank.is_terminated,
        )

    def _enforce_time(self, rank: _Rank, now: float) -> None:
        is_awaited = self._over_since is not None or bool(self.endings)
        if is_awaited and rank.pid in self._children.frozen:
            if now > self._frozen_since.setdefault(rank.pid, now) + _BRIEF_SECONDS:
                self._kill(rank, "is frozen")
            return
        self._frozen_since.pop(rank.pid, None)
        if self._over_since is None:
            return
        waited = now - self._over_since
        if now > self._deadline:
            self._kill(rank, f"has not ended within {waited:.0f} s")
        elif waited > _BRIEF_SECONDS and not Report.read(rank.report_file).has_steps:
            self._terminate(rank)
            if waited > 2 * _BRIEF_SECONDS:
                self._kill(rank, "has nothing to save and does not end")

    def _terminate(self, rank: _Rank) -> None:
        if not rank.is_terminated:
            rank.is_terminated = True
            self._children.signal_group(rank.group, signal.SIGTERM)

    def _kill(self, rank: _Rank, why: str) -> None:
        self._say(f"Rank {rank.number} {why}, so it is killed.")
        rank.killed_at = time.monotonic()
        self._children.signal_group(rank.group, signal.SIGKILL)

"""After a start: whether to make another, how soon, and otherwise with which code to exit. It only computes."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from resumable.distributed.launcher_link import Report
from resumable.errors import EXIT_PREEMPTED

_LONGEST_DELAY = 60.0
# What Python and argparse exit with for a bad command line, and a shell for a program that it cannot run.
_BAD_COMMAND_CODES = (2, 126, 127)


@dataclass
class RankEnding:
    """How a rank has ended.

    Args:
        rank: Its number among all ranks.
        code: Its exit code, or minus the signal that killed it.
        time: When, in seconds since 1970.
        report: Its last.
        is_by_launcher: Whether the launcher has killed it, after something else had ended the start.
        is_by_signal: Whether it has died of a signal that the launcher got and passed on.
        was_asked: Whether the launcher has asked it to end, so that its 75 is no preemption from outside.
    """

    rank: int
    code: int
    time: float = 0.0
    report: Report = field(default_factory=Report)
    is_by_launcher: bool = False
    is_by_signal: bool = False
    was_asked: bool = False

    @property
    def shell_code(self) -> int:
        """Its code as a shell shows it, which is 128 plus the number of a signal."""
        return self.code if self.code >= 0 else 128 - self.code

    def __str__(self) -> str:
        if self.code >= 0:
            return f"Rank {self.rank} exited with {self.code}"
        names = {each.value: each.name for each in signal.Signals}
        return f"Rank {self.rank} was killed by {names.get(-self.code, f'signal {-self.code}')}"


@dataclass
class NodeEnding:
    """How a start has ended on one node.

    Args:
        ranks: Each of its ranks' endings.
        is_leaving: Whether its launcher has got a signal, and so takes part in no further start.
        is_lost: Whether it has fallen silent, so that nothing is known of its ranks.
        wants_new_group: Whether it has ended the start because a node had arrived, or one seemed to be lost.
    """

    ranks: list[RankEnding] = field(default_factory=list)
    is_leaving: bool = False
    is_lost: bool = False
    wants_new_group: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuild one from the `fields` that `dataclasses.asdict` gave on another node."""
        ranks = [RankEnding(**rank | {"report": Report(**rank["report"])}) for rank in fields["ranks"]]
        return cls(ranks, fields["is_leaving"], fields["is_lost"], fields["wants_new_group"])


@dataclass
class Tally:
    """What the starts so far have come to. A node that joins takes it over from the others.

    Args:
        starts: How many have ended.
        failures: How many of them have failed.
        in_vain: How many of those, in a row, have gained no step.
        ranks: How many ranks the first had.
        has_opened: Whether any has opened a run.
        furthest: The furthest finished step, after the number of its run within the script. Empty if there is none.
        latest_resume: The same, for the furthest step that a start has resumed from.
    """

    starts: int = 0
    failures: int = 0
    in_vain: int = 0
    ranks: int = 0
    has_opened: bool = False
    furthest: list[int] = field(default_factory=list)
    latest_resume: list[int] = field(default_factory=list)


class Decision(NamedTuple):
    """What follows a start.

    Args:
        exit_code: The launcher's, or None to start again.
        message: For the user. It may be empty.
        delay: The seconds to wait before starting again.
    """

    exit_code: int | None
    message: str = ""
    delay: float = 0.0


@dataclass
class RestartPolicy:
    """Every node has one, and they all come to the same decision.

    Args:
        max_restarts: How many failures may be followed by a restart. None means any number.
        max_in_vain: How many restarts in a row may follow a start that gained no step.
        min_nodes: The fewest nodes that can go on.
        tally: The starts so far.
    """

    max_restarts: int | None
    max_in_vain: int
    min_nodes: int = 1
    tally: Tally = field(default_factory=Tally)

    def decide(self, nodes: Sequence[NodeEnding]) -> Decision:
        """Count a start that has ended as its `nodes` say, and decide what follows."""
        ranks = [rank for node in nodes for rank in node.ranks]
        has_gained = self._count([rank.report for rank in ranks])
        lost = [number for number, node in enumerate(nodes) if node.is_lost]
        if not any(rank.code for rank in ranks) and 0 not in lost:  # The first node has the rank that commits.
            return Decision(0)

        culprit = _first_to_fail(ranks)
        if culprit and culprit.report.is_final and culprit.code > 0:
            return Decision(culprit.shell_code, f"{culprit}, and no restart can mend its error.")
        if culprit and culprit.is_by_signal and culprit.code == -signal.SIGINT:
            return Decision(culprit.shell_code)  # Ctrl-C has ended it with no save.
        staying = [node for node in nodes if not (node.is_leaving or node.is_lost)]
        if any(node.is_leaving for node in nodes):
            if len(staying) >= self.min_nodes:
                return Decision(None, "A node has been told to end. Going on without it.")
            if culprit and culprit.code > 0 and not culprit.report.is_bystander:
                return Decision(culprit.code, f"{culprit}.")
            return Decision(EXIT_PREEMPTED)
        if lost:
            return self._after_failure(f"Node {lost[0]} has fallen silent", 1, has_gained)
        if any(node.wants_new_group for node in nodes):
            return Decision(None, "A node has arrived, or was out of reach for a while. Starting again.")
        if any(rank.code == EXIT_PREEMPTED and not rank.was_asked for rank in ranks) or not culprit:
            return Decision(EXIT_PREEMPTED)

        # An error that comes twice before the very first step is the script's own. Once may be bad luck.
        has_never_worked = culprit.code > 0 and not self.tally.furthest
        if has_never_worked and (self.tally.failures or culprit.code in _BAD_COMMAND_CODES):
            return Decision(culprit.shell_code, f"{culprit} before any step was finished. Giving up.")
        return self._after_failure(str(culprit), culprit.shell_code, has_gained)

    def _count(self, reports: Sequence[Report]) -> bool:
        """Returns whether the start has gained a step.

        One that only repeats lost steps has, if a start before it has saved more than any before that.
        """
        tally = self.tally
        tally.starts += 1
        tally.has_opened |= any(report.runs for report in reports)
        working = [report for report in reports if report.has_steps]
        furthest = max(([report.runs, report.step] for report in working), default=[])
        resumed = max(([report.runs, report.first_step] for report in working), default=[])
        has_gained = furthest > tally.furthest or resumed > tally.latest_resume
        tally.furthest = max(tally.furthest, furthest)
        tally.latest_resume = max(tally.latest_resume, resumed)
        return has_gained

    def _after_failure(self, what: str, code: int, has_gained: bool) -> Decision:
        tally = self.tally
        tally.failures += 1
        tally.in_vain = 0 if has_gained else tally.in_vain + 1
        if self.max_restarts is not None and tally.failures > self.max_restarts:
            return Decision(code, f"{what}. Giving up, as --max-restarts is {self.max_restarts}.")
        if tally.in_vain > self.max_in_vain:
            return Decision(code, f"{what}. Giving up, as the last {tally.in_vain} starts have gained no step.")
        if tally.in_vain < 2:  # One fault may well follow another.
            return Decision(None, f"{what}. Starting again.")
        delay = min(2.0 ** (tally.in_vain - 1), _LONGEST_DELAY)
        return Decision(None, f"{what}. {tally.in_vain} starts have gained no step; the next is in {delay:g} s.", delay)


def _first_to_fail(ranks: Sequence[RankEnding]) -> RankEnding | None:
    """A rank that raises an error wakes the others first, and they may be gone before it is."""
    failed = [rank for rank in ranks if rank.code not in (0, EXIT_PREEMPTED)]
    return min(
        failed,
        key=lambda rank: (rank.is_by_launcher, rank.report.is_bystander, not rank.report.is_final, rank.time),
        default=None,
    )

"""Starting a rank: as a fork of the warm process where there is one, and otherwise cold."""

import dataclasses
import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from resumable.tools.launcher import entry
from resumable.tools.launcher.children import Children
from resumable.tools.launcher.fork_safety import VARIABLES_OF_A_START
from resumable.tools.launcher.import_log import ImportLog
from resumable.tools.launcher.python_command import PythonCommand
from resumable.tools.launcher.warm_process import Refusal

# Each refusal costs a new warm process. After this many, the imports from the next one on are left to the ranks.
_MOST_REFUSALS = 5
# How long a restart waits for the warm process, whose imports may hang.
_LONGEST_WAIT = 120.0
_CONNECTION_ERRORS = (EOFError, OSError)


class RankStarter:
    """Starts ranks, and keeps the warm process in step with what they import.

    Args:
        command: The user's.
        environment: The variables that all ranks of all starts have.
        children: Owns the processes.
        wants_warm: False starts every rank cold, with the command exactly as it is.
        say: Shows a line to the user.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        children: Children,
        wants_warm: bool,
        say: Callable[[str], None],
    ) -> None:
        python = PythonCommand.parse(command)
        is_ours = wants_warm and python is not None and python.uses_this_python
        self._command = entry.command_line(python) if python and is_ours else list(command)
        self._can_be_warm = is_ours and children.adopts_orphans
        self._environment = {name: value for name, value in environment.items() if name not in VARIABLES_OF_A_START}
        self._children = children
        self._say = say
        self._log = ImportLog()
        self._log_sizes: dict[Path, int] = {}  # Of each rank's file in this start, when it was last read.
        self._refused: list[str] = []
        self._warm: Connection | None = None
        self._warm_pid = 0
        self._is_importing = False
        self._has_news = False  # Whether the log holds more than the warm process has been sent.

    def prepare(self, is_interrupted: Callable[[], bool]) -> None:
        """Before a start, wait until the warm process has made its imports, or until `is_interrupted`."""
        self._log_sizes = {}
        if self._log.is_outdated():
            self._say("The code has been edited, so this start is a cold one.")
            self._forget()
        deadline = time.monotonic() + _LONGEST_WAIT
        self._advance()
        while self._is_importing and not is_interrupted():
            if time.monotonic() > deadline:
                self._give_up(f"has not made its imports in {_LONGEST_WAIT:g} s")
            self._advance(patience=0.05)

    def start(self, variables: Mapping[str, str], import_log: Path) -> int:
        """Start a rank, and return its process id.

        Args:
            variables: The rank's own.
            import_log: A new file, in which it notes its imports.
        """
        if self._can_be_warm:
            variables = {**variables, entry.IMPORT_LOG: str(import_log)}
            import_log.write_text("")
            self._log_sizes[import_log] = 0
        if self._warm and not self._is_importing:
            try:
                self._warm.send(dict(variables))
                pid: int = self._warm.recv()
            except _CONNECTION_ERRORS:  # It was killed, perhaps with the ranks. This start's logs will make another.
                self._forget()
            else:
                self._children.adopt(pid)
                return pid
        return self._children.start(self._command, {**self._environment, **variables})

    def learn(self) -> None:
        """While the ranks run, pass on to the warm process what they have imported since the last call."""
        try:
            sizes = {path: path.stat().st_size for path in self._log_sizes}
            if sizes != self._log_sizes and all(sizes.values()):
                self._log_sizes = sizes
                first, *others = map(ImportLog.read, sizes)
                first.keep_what_ranks_share(others)
                self._log.extend(first)
                self._has_news = True
        except (OSError, ValueError):  # The scratch folder has been cleaned up, or its disk is full.
            self._log_sizes = {}
        self._advance()

    def _advance(self, patience: float = 0.0) -> None:
        """Take the warm process's answer if it comes within `patience` seconds, and send it any news."""
        try:
            if self._warm and self._warm.poll(patience):
                self._is_importing = False
                if refusal := self._warm.recv():
                    self._leave_out(refusal)
            if self._has_news and self._can_be_warm and not self._is_importing:
                self._send_log()
        except _CONNECTION_ERRORS:
            self._say("The warm process has died, so the next start is a cold one.")
            self._log_sizes = {}
            self._forget()

    def _send_log(self) -> None:
        if not self._warm:
            self._warm, theirs = multiprocessing.Pipe()
            with theirs:
                environment = {**self._environment, entry.WARM_CONNECTION: str(theirs.fileno())}
                self._warm_pid = self._children.start(self._command, environment, [theirs.fileno()])
        wanted = []
        for each in self._log.imports:
            if each.module in self._refused[_MOST_REFUSALS:]:
                break
            if not any(f"{each.module}.".startswith(f"{refused}.") for refused in self._refused):
                wanted.append(each)
        self._warm.send(dataclasses.replace(self._log, imports=wanted))
        self._has_news = False
        self._is_importing = True

    def _leave_out(self, refusal: Refusal) -> None:
        self._say(f"Each restart will import {refusal.module} anew, as that {refusal.reason}.")
        self._refused.append(refusal.module)
        self._end_warm_process()
        self._has_news = True

    def _give_up(self, what: str) -> None:
        self._say(f"The warm process {what}, so all starts will be cold.")
        self._can_be_warm = False
        self._forget()

    def _forget(self) -> None:
        self._end_warm_process()
        self._log = ImportLog()
        self._has_news = False

    def _end_warm_process(self) -> None:
        if self._warm:
            self._warm.close()
            self._children.end_group(self._warm_pid)
        self._warm = None
        self._is_importing = False

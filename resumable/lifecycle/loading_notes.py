"""Telling the user what has gone wrong in one rank's loaders, and keeping it for `resumable status`."""

import contextlib
import os
import threading
from collections import Counter

from resumable.data.supervision import Mishap
from resumable.distributed.process_group import World
from resumable.history.ledger import Ledger
from resumable.history.rank_notes import add_rank_note
from resumable.history.trackers.console import Console
from resumable.storage.folder_lock import Claim
from resumable.storage.secrets import Redactor

_TOLD_IN_FULL = 5  # Of each kind. Later ones are counted, and told when the count has doubled.
_LONGEST_TEXT = 600
_LAST_WRITE_SECONDS = 5.0


class LoadingNotes:
    """Each rank speaks for itself, as no other may wait for it.

    Args:
        claim: The start's claim on the run's folder.
        start: The start's number.
        world: The ranks.
        redactor: Hides the credentials that a data set's error may quote.
    """

    def __init__(self, claim: Claim, start: int, world: World, redactor: Redactor) -> None:
        self._claim = claim
        self._start = start
        self._rank = world.rank
        self._prefix = f"On rank {world.rank}: " if world.size > 1 else ""
        self._redactor = redactor
        self._console = Console(redactor, verbose=False, is_silent=False)
        self._counts: Counter[Mishap] = Counter()
        self._texts: list[str] = []
        self._stored = ""
        self._writer: threading.Thread | None = None
        self._process_id = os.getpid()

    def add(self, mishap: Mishap, text: str) -> None:
        """Note a `mishap`, which the sentence `text` describes."""
        self._counts[mishap] += 1
        count = self._counts[mishap]
        text = self._redactor.text(text)
        if len(text) > _LONGEST_TEXT:
            text = f"{text[: _LONGEST_TEXT // 2]} ... {text[-_LONGEST_TEXT // 2 :]}"
        if count <= _TOLD_IN_FULL:
            self._texts.append(text)
            self._console.warning(self._prefix + text)
        elif count.bit_count() == 1:
            self._console.warning(f"{self._prefix}{text} So far, {count:,} {mishap.value}.")
        else:
            return
        self._store_in_background()

    def left_out(self, text: str) -> None:
        """Note the `text` about a sample that is left out for the first time."""
        self.add(Mishap.LEFT_OUT, text)

    def close(self) -> None:
        """Store the final counts."""
        if self._counts and os.getpid() == self._process_id:
            self._store_in_background().join(_LAST_WRITE_SECONDS)

    def _store_in_background(self) -> threading.Thread:
        totals = [f"In all, {count:,} {kind.value}." for kind, count in self._counts.items() if count > _TOLD_IN_FULL]
        note = self._prefix + " ".join([*self._texts, *totals])
        self._writer = threading.Thread(
            target=self._store, args=(note, self._writer), name="resumable-note", daemon=True
        )
        self._writer.start()
        return self._writer

    def _store(self, note: str, earlier_writer: threading.Thread | None) -> None:
        if earlier_writer:
            earlier_writer.join()
        with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
            # A start that records nothing, such as one that is refused, must not seem to be the run's last.
            if note != self._stored and self._start in Ledger(self._claim.run).starts:
                self._claim.require_intact()
                add_rank_note(self._claim.run, self._start, self._rank, note)
                self._stored = note

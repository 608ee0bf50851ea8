"""The notes that single ranks have made on their own. Each has a file beside the ledger's, as only rank 0 writes that.

ledger/start-0002.note-3.json    what has gone wrong in the loaders of rank 3 in the second start
"""

import re
from collections import defaultdict
from pathlib import Path

from resumable.history.records import NoteRecord, from_line, to_line
from resumable.storage.files import list_names, read_bytes, write_atomically

_FILE = re.compile(r"start-(?P<start>\d{1,9})\.note-(?P<rank>\d{1,9})\.json")
_LARGEST_FILE = 1 << 20


def add_rank_note(run: Path, start: int, rank: int, text: str) -> None:
    """Store one rank's note.

    Args:
        run: The run's folder.
        start: The start's number.
        rank: That rank.
        text: The note, which replaces its earlier one.
    """
    path = run / "ledger" / f"start-{start:04d}.note-{rank}.json"
    write_atomically(path, to_line(NoteRecord(kind="note", text=text)))


def rank_notes(run: Path) -> defaultdict[int, list[str]]:
    """Return each start's notes by its number, in the order of the ranks.

    Args:
        run: The run's folder.
    """
    notes = defaultdict(list)
    matches = filter(None, map(_FILE.fullmatch, list_names(run / "ledger")))
    for match in sorted(matches, key=lambda match: int(match["rank"])):
        path = run / "ledger" / match[0]
        record = from_line(read_bytes(path, _LARGEST_FILE), path)
        if record and record["kind"] == "note":
            notes[int(match["start"])].append(record["text"])
    return notes

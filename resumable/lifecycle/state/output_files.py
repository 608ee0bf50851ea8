"""All the files that a run takes back at a resume."""

import contextlib
import json
import os
from collections.abc import Set
from pathlib import Path
from typing import IO, Any

from resumable.distributed.process_group import World
from resumable.errors import StateGone
from resumable.lifecycle.reproduction_guide import ReproductionGuide
from resumable.lifecycle.state.output_file import OutputFile
from resumable.samplers import derive_key
from resumable.storage.bundle.reader import Bundle
from resumable.storage.files import list_names, make_folder, read_bytes, write_atomically
from resumable.storage.provider import RankCopy, State, StateProvider, find_copy

_KEY = "found.outputs"
_LARGEST_RECORD = 1000


class OutputFiles(StateProvider):
    """Output files by name. The run's folder notes how long each was at first, for a kill before the next save.

    Args:
        run: The run's folder.
        world: The ranks.
        guide: If the run is a reproduction. A file outside its scratch folder then has the original's rows.
    """

    def __init__(self, run: Path, world: World, guide: ReproductionGuide | None) -> None:
        self._guide = guide
        self._folder = run / "outputs"
        self._world = world
        self._files: dict[str, OutputFile] = {}
        self._marked: dict[OutputFile, int] = {}  # The files at the mark, with their lengths.

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def add(self, file: IO[Any] | os.PathLike[str], place: int, is_in_checkpoint: bool) -> OutputFile:
        """Take in a file, before the loop writes to it.

        Args:
            file: The open file, or its path.
            place: A key for where the run is.
            is_in_checkpoint: Whether the checkpoint that this start goes on from was saved after this place.
        """
        output = OutputFile(file)
        self._files[output.name] = output
        is_originals = output.is_appended_to and not self._is_own(output.name)
        if is_originals:
            output.discard_writes()
        if is_in_checkpoint or is_originals or not output.is_appended_to:
            return output
        record = self._folder / f"{derive_key(output.name, place, self._world.rank):016x}.json"
        if record.name in list_names(self._folder):  # An earlier start has been here.
            output.load_state_dict(json.loads(read_bytes(record, _LARGEST_RECORD)))
        else:
            make_folder(self._folder)
            write_atomically(record, json.dumps(output.state_dict()).encode())
        return output

    def remove(self, name: str) -> None:
        """Forget the file with this `name`."""
        del self._files[name]

    def before_capture(self) -> None:
        """Let every rank finish its rows, as several may write to one file."""

        def flush() -> None:
            for output in self._files.values():
                output.flush()

        self._world.together(flush)

    def capture(self) -> State:
        """Where each of this rank's files is."""
        return _as_state({name: output.state_dict() for name, output in self._files.items()})

    def mark(self) -> None:
        """Note how long each file is."""
        self._marked = {output: output.length() for output in self._files.values()}

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Leave the files as they are, with nothing to `undo`. The resume cuts off what the step has written."""
        for output, length in self._marked.items():
            if output.length() < length:
                raise StateGone(f"the step had shortened {output.name}")

    def has_own_changes(self) -> bool:
        """Whether this rank has written since the mark."""
        return self._marked != {output: output.length() for output in self._files.values()}

    def capture_own(self) -> State:
        """Where each of this rank's files was at the mark."""
        state = _as_state({output.name: output.state_dict(length) for output, length in self._marked.items()})
        state.files = [output.name for output in self._marked]
        return state

    def capture_alone(self) -> State:
        """The same."""
        return self.capture_own()

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Take each file back to where it was in `checkpoint`, whatever has `changed`."""
        self.write_again(checkpoint, cuts=True)

    def write_again(self, checkpoint: Bundle, cuts: bool) -> None:
        """Fill the files that this start has emptied as in `checkpoint`. If it `cuts`, also shorten the others."""
        where = find_copy(checkpoint, _KEY, self._world.rank)
        for name, state in checkpoint.load(*where).items() if where else ():
            if name in self._files and ("contents" in state or (cuts and self._is_own(name))):
                self._files[name].load_state_dict(state)

    def _is_own(self, name: str) -> bool:
        return self._guide is None or self._guide.is_in_scratch(name)


def _as_state(states: dict[str, Any]) -> State:
    return State(copies={_KEY: RankCopy(states, per_rank=True)} if states else {})

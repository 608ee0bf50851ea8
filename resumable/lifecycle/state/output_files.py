"""All the files that a run takes back at a resume."""

import json
import os
from collections.abc import Set
from pathlib import Path
from typing import IO, Any

from resumable.distributed.process_group import World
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
    """

    def __init__(self, run: Path, world: World) -> None:
        self._folder = run / "outputs"
        self._world = world
        self._files: dict[str, OutputFile] = {}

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
        if is_in_checkpoint or not output.is_appended_to:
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
        states = {name: output.state_dict() for name, output in self._files.items()}
        return State(copies={_KEY: RankCopy(states, per_rank=True)} if states else {})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Take each file back to where it was in `checkpoint`, whatever has `changed`."""
        self.write_again(checkpoint, cuts=True)

    def write_again(self, checkpoint: Bundle, cuts: bool) -> None:
        """Fill the files that this start has emptied as in `checkpoint`. If it `cuts`, also shorten the others."""
        where = find_copy(checkpoint, _KEY, self._world.rank)
        for name, state in checkpoint.load(*where).items() if where else ():
            if name in self._files and (cuts or "contents" in state):
                self._files[name].load_state_dict(state)

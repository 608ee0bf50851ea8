"""A study's folder: its design in study.json, and for each cell a run, a log and a record of its last launch."""

import re
import shlex
import signal
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import xxhash

from resumable.errors import EXIT_PREEMPTED, ResumableError
from resumable.storage.checked_json import FORMAT, check_format, seal, unseal
from resumable.storage.file_locks import is_locked
from resumable.storage.files import write_atomically
from resumable.storage.folder_lock import is_held
from resumable.terminal_text import printable
from resumable.tools.study.design import Variants, fill

STUDY_FILE = "study.json"

_LONGEST_FOLDER_NAME = 60  # Without its hash.


@dataclass(frozen=True, kw_only=True)
class Study:
    """A study's design, as study.json stores it.

    Args:
        path: The study's folder.
        command: The words of the command, with `{out}`, `{seed}` and a placeholder for each varied name.
        variants: By each variant's name, the values of its placeholders. The first is the baseline.
        seeds: The seeds that every variant runs with.
        threads: The CPU threads of each cell. The count changes bits, so it belongs to the study and not to a launch.
        fork: The run that each cell is forked from, if any. It may hold placeholders.
        fork_at: The checkpoint to fork from: "last", "best", or a step.
        folders: By variant, a folder that is not named after it, because the name has since lost a credential.
    """

    path: Path
    command: list[str]
    variants: Variants
    seeds: list[int]
    threads: int
    fork: str | None = None
    fork_at: str = "last"
    folders: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a study from its study.json.

        Args:
            path: The study's folder.

        Raises:
            NewerFormat: A later release wrote the file.
            ResumableError: The file is damaged.
        """
        file = path / STUDY_FILE
        record = unseal(file.read_bytes()) or {}
        version = record.pop("format", None)
        if isinstance(version, int):
            check_format(version, file)
        field_names = {each.name for each in fields(cls)}
        if record.keys() | {"path", "folders"} != field_names:
            raise ResumableError(
                f"{file} is damaged, or was edited, or is not a study's. "
                "Move it away, and repeat the `resumable ablate` that made the study.",
                kind="damaged_study",
            )
        return cls(path=path, **record)

    def write(self) -> None:
        """Write study.json, atomically."""
        record = asdict(self)
        del record["path"]
        if not self.folders:
            del record["folders"]
        write_atomically(self.path / STUDY_FILE, seal({"format": FORMAT, **record}, indent=2))

    def folder_of(self, variant: str) -> str:
        """The name of the folder that holds a variant's runs.

        Args:
            variant: The variant's name.
        """
        return self.folders.get(variant) or folder_name(variant)

    def merged_with(self, later: "Study", begun: set[str]) -> "Study":
        """This study with the seeds and variants of a later launch added.

        Args:
            later: What the later launch asks for.
            begun: The variants that have a run, or a cell that is running or queued. Their meaning must not change.

        Raises:
            ResumableError: The later launch would change a variant that has begun.
        """
        old_and_new: dict[str, tuple[Any, Any]] = {
            "the command": (shlex.join(self.command), shlex.join(later.command)),
            "--threads": (self.threads, later.threads),
            "--fork": (self.fork, later.fork),
            "--fork-at": (self.fork_at, later.fork_at),
        }
        has_changed = any(old != new for old, new in old_and_new.values())
        if has_changed and not begun:  # As when a misspelt command is fixed.
            return later

        for name in sorted(begun & later.variants.keys()):
            old_and_new[f"the variant {name!r}"] = (self.variants[name], later.variants[name])
        changes = ""
        for what, (old, new) in old_and_new.items():
            if old != new:
                changes += f"  {what} was {printable(str(old))}\n  and is now {printable(str(new))}\n"
        if changes:
            raise ResumableError(
                f"This is not the study in {printable(str(self.path))}:\n{changes}"
                "Nothing was run. Undo the difference, give a changed variant a new name, or use another folder.",
                kind="study_changed",
            )
        return replace(self, variants=self.variants | later.variants, seeds=sorted({*self.seeds, *later.seeds}))

    @property
    def cells(self) -> list["Cell"]:
        """All cells, seed by seed, so that a study that is cut short has whole pairs to compare."""
        return [Cell(self, variant, seed) for seed in self.seeds for variant in self.variants]


class Cell:
    """One variant with one seed. Its state is read from its files each time that it is asked for.

    Args:
        study: The study that it belongs to.
        variant: The variant's name.
        seed: The seed.

    Attributes:
        run: The run's folder, which the command gets as `{out}`.
        log: The file that holds the command's output.
        record_file: The file that holds `record`.
    """

    def __init__(self, study: Study, variant: str, seed: int) -> None:
        self.study = study
        self.variant = variant
        self.seed = seed
        self.run = study.path / "runs" / study.folder_of(variant) / f"seed-{seed}"
        self.log = self.run.with_suffix(".log")
        self.record_file = self.run.with_suffix(".json")

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    def filled(self, word: str) -> str:
        """The word with each placeholder replaced by this cell's value.

        Args:
            word: A word of the study's command, or the path that it forks from.
        """
        built_in = {"out": str(self.run.absolute()), "seed": str(self.seed)}
        return fill(word, self.study.variants[self.variant] | built_in)

    @property
    def command(self) -> list[str]:
        """The words to run. A word that the variant leaves empty is dropped, so that a flag can be varied."""
        words = []
        for template in self.study.command:
            word = self.filled(template)
            if word or not template:
                words.append(word)
        return words

    @property
    def user_settings(self) -> dict[str, str]:
        """What the user has set: the variant's values, and the command's words under the option that each follows."""
        values = self.study.variants[self.variant]
        # These two stay placeholders, as they differ between any two cells.
        filling = values | {"out": "{out}", "seed": "{seed}"}
        settings = dict(values)
        option = ""
        for template in self.study.command:
            word = fill(template, filling)
            name, equals, value = word.partition("=")
            if equals or word.startswith("--"):
                option = name.lstrip("-")
                settings[option] = value
            elif option:
                settings[option] = f"{settings[option]} {word}".strip()
        return settings

    @property
    def record(self) -> dict[str, Any]:
        """What is known of its last launch. It is empty before the first.

        The launcher notes its "gpus" or its Slurm "task". The runner adds its "host" and process "group", and in the
        end the command's "exit" code and whether it was "signalled" to stop.
        """
        try:
            return unseal(self.record_file.read_bytes()) or {}
        except FileNotFoundError:
            return {}

    def note(self, record: dict[str, Any]) -> None:
        """Replace the cell's record, atomically.

        Args:
            record: The whole new record.
        """
        write_atomically(self.record_file, seal(record))

    @property
    def is_done(self) -> bool:
        """Whether its command has exited with 0, and has left something in `{out}`."""
        return self.record.get("exit") == 0 and self.run.exists()

    @property
    def failure(self) -> str | None:
        """How its last launch failed, in words. It is None if the cell is done, was stopped, or has not ended."""
        record = self.record
        exit_code = record.get("exit")
        if exit_code is None or exit_code == EXIT_PREEMPTED or self.is_done or record.get("signalled"):
            return None
        if exit_code < 0:
            return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        if exit_code == 0:
            return "the command left nothing in {out}"
        return f"exit code {exit_code}"

    @property
    def is_running(self) -> bool:
        """Whether any of its processes is alive, whichever launcher has started it."""
        # They hold a lock on the log, which outlives the launcher and begins before the run's own lock.
        # Once the exit code is known, the holder is only some daemon that the command has left.
        if is_locked(self.log, count_shared=True) and "exit" not in self.record:
            return True
        return is_held(self.run)


def folder_name(variant: str) -> str:
    """A folder's name that is safe on any file system, and that no other variant gets.

    A plain name stays as it is. Any other gets a hash after a dot, which no plain name has.

    Args:
        variant: The variant's name.
    """
    plain = re.sub(r"[^a-z0-9_]+", "-", variant.lower())
    plain = plain[:_LONGEST_FOLDER_NAME].strip("-") or "variant"
    if plain == variant:
        return plain
    digest = xxhash.xxh3_64_hexdigest(ascii(variant).encode())
    return f"{plain}.{digest[:10]}"

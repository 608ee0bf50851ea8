"""A study's folder: its design in study.json, and for each cell a run, a log and a record of its last launch."""

import contextlib
import fcntl
import re
import shlex
import signal
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import xxhash

from resumable.errors import EXIT_PREEMPTED, ResumableError
from resumable.storage.checked_json import FORMAT, check_format, seal, unseal
from resumable.storage.files import write_atomically
from resumable.storage.folder_lock import is_held
from resumable.terminal_text import printable
from resumable.tools.study.design import Variants, fill

FILE = "study.json"


@dataclass(frozen=True, kw_only=True)
class Study:
    path: Path
    command: list[str]
    variants: Variants
    seeds: list[int]
    threads: int  # Of each cell. The count changes bits, so it belongs to the study and not to a launch.
    fork: str | None = None
    fork_at: str = "last"
    # By variant, a folder that is not named after it, because the name has since lost a credential.
    folders: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        record = unseal((path / FILE).read_bytes()) or {}
        if isinstance(version := record.pop("format", None), int):
            check_format(version, path / FILE)
        if record.keys() | {"path", "folders"} != {each.name for each in fields(cls)}:
            raise ResumableError(
                f"{path / FILE} is damaged, or was edited, or is not a study's. "
                "Move it away, and repeat the `resumable ablate` that made the study.",
                kind="damaged_study",
            )
        return cls(path=path, **record)

    def write(self) -> None:
        record = {name: value for name, value in asdict(self).items() if name != "path"}
        if not self.folders:
            del record["folders"]
        write_atomically(self.path / FILE, seal({"format": FORMAT, **record}, indent=2))

    def folder_of(self, variant: str) -> str:
        """The name of the folder that holds a variant's runs.

        Args:
            variant: The variant's name.
        """
        return self.folders.get(variant) or folder_name(variant)

    def extended(self, later: "Study", begun: set[str]) -> "Study":
        """With the seeds and variants of a later launch, which must not change what the variants in `begun` mean."""
        pairs: dict[str, tuple[Any, Any]] = {
            "the command": (shlex.join(self.command), shlex.join(later.command)),
            "--threads": (self.threads, later.threads),
            "--fork": (self.fork, later.fork),
            "--fork-at": (self.fork_at, later.fork_at),
        }
        if not begun and any(old != new for old, new in pairs.values()):  # As when a misspelt command is mended.
            return later
        for name in sorted(begun & later.variants.keys()):
            pairs[f"the variant {name!r}"] = self.variants[name], later.variants[name]
        changes = [
            f"  {what} was {printable(str(old))}\n  and is now {printable(str(new))}\n"
            for what, (old, new) in pairs.items()
            if old != new
        ]
        if changes:
            raise ResumableError(
                f"This is not the study in {printable(str(self.path))}:\n{''.join(changes)}"
                "Nothing was run. Undo the difference, give a changed variant a new name, or use another folder.",
                kind="study_changed",
            )
        return replace(self, variants=self.variants | later.variants, seeds=sorted({*self.seeds, *later.seeds}))

    @property
    def cells(self) -> list["Cell"]:
        """Seed by seed, so that a study cut short has whole pairs."""
        return [Cell(self, variant, seed) for seed in self.seeds for variant in self.variants]


class Cell:
    """One variant with one seed."""

    def __init__(self, study: Study, variant: str, seed: int) -> None:
        self.study, self.variant, self.seed = study, variant, seed
        self.run = study.path / "runs" / study.folder_of(variant) / f"seed-{seed}"
        self.log = self.run.with_suffix(".log")
        self.record_file = self.run.with_suffix(".json")

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    def filled(self, word: str) -> str:
        return fill(word, self.study.variants[self.variant] | {"out": str(self.run.absolute()), "seed": str(self.seed)})

    @property
    def command(self) -> list[str]:
        """A word that a variant leaves empty is dropped, so that a flag can be varied."""
        return [filled for word in self.study.command if (filled := self.filled(word)) or not word]

    @property
    def asked(self) -> dict[str, str]:
        """The variant's values, and each word of the command under the option that it belongs to."""
        values = self.study.variants[self.variant]
        asked, option = dict(values), ""
        for word in (fill(word, values | {"out": "{out}", "seed": "{seed}"}) for word in self.study.command):
            name, equals, value = word.partition("=")
            if equals or word.startswith("--"):
                option = name.lstrip("-")
                asked[option] = value
            elif option:
                asked[option] = f"{asked[option]} {word}".strip()
        return asked

    @property
    def record(self) -> dict[str, Any]:
        """Where it was last launched, and under "exit" the command's exit code, once that is known."""
        try:
            return unseal(self.record_file.read_bytes()) or {}
        except FileNotFoundError:
            return {}

    def note(self, record: dict[str, Any]) -> None:
        write_atomically(self.record_file, seal(record))

    @property
    def is_done(self) -> bool:
        return self.record.get("exit") == 0 and self.run.exists()

    @property
    def failure(self) -> str | None:
        record = self.record
        code = record.get("exit")
        if code is None or code == EXIT_PREEMPTED or self.is_done or record.get("signalled"):
            return None
        if code < 0:
            return f"killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exit code {code}" if code else "the command left nothing in {out}"

    @property
    def is_running(self) -> bool:
        """Its processes hold a lock on the log, which outlives the launcher and begins before the run's own lock."""
        with contextlib.suppress(OSError), self.log.open("r+b") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if "exit" not in self.record:  # Afterwards, it is only some daemon that the command has left.
                    return True
        return is_held(self.run)


def folder_name(variant: str) -> str:
    """A plain name stays as it is. Any other gets a hash after a dot, which no plain name has."""
    plain = re.sub(r"[^a-z0-9_]+", "-", variant.lower())[:60].strip("-") or "variant"
    return plain if plain == variant else f"{plain}.{xxhash.xxh3_64_hexdigest(ascii(variant).encode())[:10]}"

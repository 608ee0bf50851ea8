"""Reading a run, also while it is going. Only reading tensors imports torch."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from resumable import garbage_collection
from resumable.errors import DamagedBundle, ResumableError
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.fork import parent_of
from resumable.history.ledger import Ledger, Record, mention
from resumable.history.progress import Progress
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.files import locate
from resumable.storage.folder_lock import is_held

if TYPE_CHECKING:
    from resumable.storage.bundle.reader import Bundle

T = TypeVar("T")
Which = int | str


def read(path: str | PathLike[str], storage_options: Mapping[str, Any] | None = None) -> "RunView":
    return RunView(locate(path, storage_options))


class RunView:
    """Read-only. Each attribute is read from the folder when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self._catalogue = path, Checkpoints(path)
        if not (self._ledger.last_start or self._catalogue.folders() or is_held(path)):
            raise ResumableError(
                f"There is no run in {path}." if path.is_dir() else f"There is no folder {path}.", kind="no_run"
            )

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self.path)

    @property
    def status(self) -> str:
        """One of running, completed, early_stopped, pruned, preempted, failed and interrupted."""
        return "running" if is_held(self.path) else self._ending().get("status", "interrupted")

    @property
    def cause(self) -> str | None:
        """Why the run last ended, if it lived to say so."""
        return None if is_held(self.path) else self._ending().get("cause")

    def _ending(self) -> dict[str, Any]:
        ledger = self._ledger
        return ledger.ending(ledger.last_start) or {}

    @property
    def progress(self) -> Progress:
        """As of the last finished step. After a kill, that may be later than the newest bundle."""
        return self._ledger.progress()

    @property
    def starts(self) -> list[dict[str, Any]]:
        """Each start's record, with its cause, settings and environment, and under "stop" how it ended, if known."""
        ledger = self._ledger
        return [
            {**record, "start": start, "stop": ledger.ending(start), "notes": record["notes"] + ledger.notes(start)}
            for start in ledger.starts
            if (record := ledger.opening(start))
        ]

    @property
    def parent(self) -> dict[str, Any] | None:
        """Of a fork: the `path` and `identity` of the run that it came from, and a `bundle`, `start` and `step`."""
        return parent_of(self.path)

    @property
    def bundles(self) -> list[str]:
        """The names of the bundles that the run keeps, oldest first."""
        committed = self._catalogue.committed()
        return [entry.name for entry in reversed(self._catalogue.current()) if entry in committed]

    @property
    def skips(self) -> list[dict[str, Any]]:
        """Each skipped step, with its cause and the samples that may be to blame."""
        return [{"step": r["step"], **r["skipped"]} for r in self._ledger.steps(b'"skipped"') if "skipped" in r]

    @property
    def tags(self) -> list[str]:
        return sorted({tag for record in self._ledger.steps() for tag in record["values"]})

    @garbage_collection.paused()
    def history(self, tag: str) -> list[tuple[int, float]]:
        """[(step, value), ...], each step once. A value that was not finite is NaN."""
        return list(_points(self._ledger.steps(mention(tag)), tag))

    @garbage_collection.paused()
    def histories(self, tags: Iterable[str] | None = None) -> dict[str, list[tuple[int, float]]]:
        """The history of these tags, or of all, in one pass."""
        found: dict[str, list[tuple[int, float]]] = defaultdict(list, {tag: [] for tag in tags or ()})
        for record in self._ledger.steps():
            for tag, value in record["values"].items():
                if tags is None or tag in found:
                    found[tag].append((record["step"], math.nan if value is None else value))
        return dict(found)

    def latest(self, tag: str) -> tuple[int, float] | None:
        """The last of a tag's history, without reading the rest."""
        return next(_points(self._ledger.steps_backwards(mention(tag)), tag), None)

    def weights(
        self, which: Which | list[Which] = "last", model: str | None = None, raw: bool = False
    ) -> dict[str, Any]:
        """A state dict for the plain model, from the "last" or "best" bundle, or one given by step or name.

        Of a list of bundles, oldest first, it is their mean. A moving average takes the weights' place unless `raw`.
        """
        if isinstance(which, list) and len(which) > 1:
            from resumable.storage.bundle.averaging import mean_weights

            return mean_weights([self.lazy_weights(each, model, raw) for each in which])

        def load(bundle: "Bundle") -> dict[str, Any]:
            name = _model_name(bundle, model)
            weights = bundle.load(name)
            for key, mean in bundle.load("average", name).items() if bundle.keys("average", name) and not raw else ():
                weights[key].copy_(mean)
            return weights

        return self._use(which[0] if isinstance(which, list) else which, load)

    def lazy_weights(self, which: Which, model: str | None = None, raw: bool = False) -> dict[str, Any]:
        """Each tensor's shape, and a function that reads it."""

        def outline(bundle: "Bundle") -> dict[str, Any]:
            name = _model_name(bundle, model)
            forms, averaged = bundle.forms(name), set(() if raw else bundle.keys("average", name))

            def load(key: str) -> Any:
                return (
                    bundle.load("average", name, key).to(forms[key][1]) if key in averaged else bundle.load(name, key)
                )

            return {key: (forms.get(key, [None])[0], functools.partial(load, key)) for key in bundle.keys(name)}

        return self._use(which, outline)

    def choose(self, count: int, which: str = "best", by: str | None = None, mode: str = "min") -> list[Which]:
        """The steps of the "last" or "best" `count` kept bundles, oldest first. `by` is by default the monitor."""
        if which not in ("best", "last") or mode not in ("min", "max"):
            raise ResumableError(
                f'Bundles are the "best" or the "last", by "min" or "max"; not {which!r} by {mode!r}.',
                kind="bad_choice",
            )
        entries = self._catalogue.current() if which == "best" else self._catalogue.latest_in_a_row()
        steps = list(dict.fromkeys(entry.step for entry in entries))
        if which == "best":
            if not by:
                by, mode = self._monitored()
            scores, left_out = dict(self.history(by)), dict(self.history(f"{by.partition('/')[0]}/nonfinite"))
            steps = [step for step in steps if math.isfinite(scores.get(step, math.nan))]
            steps.sort(key=lambda step: (left_out.get(step, 0), scores[step] * (1 if mode == "min" else -1), step))
        if len(steps) < count:
            what = f"bundles with a {by}" if which == "best" else "bundles in a row at its end"
            raise ResumableError(
                f"The run keeps {len(steps)} {what}, not {count}. Its keep_{which} decides that.",
                kind="too_few_checkpoints",
            )
        return [*sorted(steps[:count])]

    def state(self, which: int | str = "last") -> dict[str, Any]:
        """All that a bundle holds: weights, optimizers, schedules, counters and tracked state."""
        return self._use(which, lambda bundle: bundle.load())

    def info(self, which: int | str = "last") -> dict[str, Any]:
        """What a bundle's manifest says of the run, such as its "step", "settings" and "models".

        Args:
            which: "last", "best", a step, or a bundle's name.
        """
        return self._use(which, lambda bundle: bundle.manifest.info)

    def digest(self, which: int | str = "last") -> str:
        """A hash of every bit of `state`. A resumed run's equals an unbroken one's."""
        from resumable.storage.bundle.state_tree import digest

        return digest(self.state(which))

    def _monitored(self) -> tuple[str, str]:
        if not (starts := self.starts):
            raise ResumableError(
                f"{self.path} has no sound record of its monitored score. Name a score with --by.", kind="damaged_start"
            )
        settings = starts[-1]["settings"]
        return settings["monitor"], settings["mode"]

    def _use(self, which: int | str, work: Callable[["Bundle"], T]) -> T:
        """Never falls back to another bundle, whose weights would pass for the ones that were asked for."""
        from resumable.storage.bundle.reader import Bundle

        def attempt() -> T:
            with well_formed(folder := self._catalogue.path(self._find(which))):
                return work(Bundle(folder))

        try:
            return retry_after_pruning([self.path], attempt)
        except (DamagedBundle, FileNotFoundError) as error:
            raise DamagedBundle(
                f"{self.path} has no sound bundle for {which!r}: {error}. Restore the files from a copy, or ask for "
                "another bundle by its step; `resumable verify` lists the sound ones."
            ) from error

    def _find(self, which: int | str) -> CheckpointId:
        if which == "last":
            if not (entries := self._catalogue.readable()):
                raise ResumableError(f"{self.path} has no bundle yet.", kind="no_checkpoint")
            return entries[0]
        best_step = self.progress.best_step
        entry = self._catalogue.find(which, best_step)
        if which == "best" and entry.step != best_step and self.status != "running":
            warnings.warn(f"The best step, {best_step}, was never saved. Reading {entry.name}.", stacklevel=6)
        return entry


def _points(records: Iterator[Record], tag: str) -> Iterator[tuple[int, float]]:
    points = ((record["step"], record["values"][tag]) for record in records if tag in record["values"])
    return ((step, math.nan if value is None else value) for step, value in points)


def _model_name(bundle: "Bundle", model: str | None) -> str:
    names = list(bundle.manifest.info["models"])
    if (model or next(iter(names), None)) not in names:
        raise ResumableError(f"The run has no model {model!r}. Its models: {', '.join(names)}.", kind="no_such_model")
    return model or names[0]

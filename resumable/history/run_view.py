"""`rs.read`: looking at a run, also while it is going. Only reading tensors imports torch."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from resumable import garbage_collection
from resumable.errors import DamagedBundle, ResumableError
from resumable.history.bad_samples import read_bad_samples
from resumable.history.checkpoints import Checkpoints, Lookup, retry_after_pruning
from resumable.history.fork import parent_of
from resumable.history.ledger import Ledger
from resumable.history.progress import Progress
from resumable.history.rank_notes import rank_notes
from resumable.history.records import Record, nan_if_null, search_text
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.bundle.retention import best_first, nonfinite_tags, standing_of
from resumable.storage.files import locate
from resumable.storage.folder_lock import is_held

if TYPE_CHECKING:
    from resumable.history.saved_weights import SavedWeights
    from resumable.storage.bundle.raw_reader import RawBundle
    from resumable.storage.bundle.raw_tensor import RawTensor
    from resumable.storage.bundle.reader import Bundle

T = TypeVar("T")
# "last", "best", a step, or a checkpoint's name.
Which = int | str


def read(path: str | PathLike[str], storage_options: Mapping[str, Any] | None = None) -> "RunView":
    """Open a run to read its status, metrics and weights. It may be finished, killed, or still training.

    Args:
        path: The run's folder, or its URL, such as "s3://bucket/runs/first".
        storage_options: For a URL, the options of its fsspec file system, such as credentials.

    Raises:
        ResumableError: If there is no run there.

    Example:
        >>> with rs.Run("runs/tiny", verbose=False) as run:
        ...     data = rs.Loader(torch.randn(8, 2), batch_size=2)
        ...     model = run.fit(nn.Linear(2, 1), lambda net, x: net(x).square().mean(), train=data, valid=data)
        >>> view = rs.read("runs/tiny")
        >>> view.status
        'completed'
        >>> [step for step, loss in view.history("train/loss")]
        [1, 2, 3, 4]
        >>> nn.Linear(2, 1).load_state_dict(view.weights("best"))
        <All keys matched successfully>
    """
    return RunView(locate(path, storage_options))


class RunView:
    """A read-only view of a run, which `rs.read` returns. Each member reads the folder again when it is used.

    If a checkpoint that you ask for is corrupt or lost, the view raises `DamagedBundle`. It never gives another in
    its place.

    Args:
        path: The run's folder. It stays available as `path`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoints = Checkpoints(path)
        if not (self._ledger.last_start or self._checkpoints.folders() or is_held(path)):
            problem = f"There is no run in {path}." if path.is_dir() else f"There is no folder {path}."
            raise ResumableError(f"{problem} Give the path that the script passed to rs.Run.", kind="no_run")

    @property
    def status(self) -> str:
        """One of "running", "completed", "early_stopped", "pruned", "preempted", "failed" and "interrupted".

        A run that was killed is "interrupted".
        """
        if is_held(self.path):
            return "running"
        return self._ending().get("status", "interrupted")

    @property
    def cause(self) -> str | None:
        """Why the run last ended. It is None while it runs, and if it did not live to say why."""
        if is_held(self.path):
            return None
        return self._ending().get("cause")

    @property
    def progress(self) -> Progress:
        """The counters as of the last finished step. After a kill, that may be later than the newest checkpoint."""
        return self._ledger.progress()

    @property
    def starts(self) -> list[dict[str, Any]]:
        """A record of each time that the run was started, oldest first.

        Among its keys are "start" (the number), "cause", "settings", "environment", "notes", and "stop", which says
        how that start ended, or is None if that is not known.
        """
        ledger = self._ledger
        starts = []
        of_single_ranks = rank_notes(self.path)
        for start in ledger.starts:
            if opening := ledger.opening(start):
                notes = opening["notes"] + ledger.notes(start) + of_single_ranks[start]
                starts.append({**opening, "start": start, "stop": ledger.ending(start), "notes": notes})
        return starts

    @property
    def inexact_kernels(self) -> list[str]:
        """The kernels with no deterministic form that the run has used. With any, its bits cannot be promised."""
        ledger = self._ledger
        return sorted({kernel for start in ledger.starts for kernel in ledger.inexact_kernels(start)})

    @property
    def parent(self) -> dict[str, Any] | None:
        """Where a fork came from, or None if the run is not a fork.

        It has the "path" and "identity" of the parent, and the "bundle" (name), "start" and "step" of the checkpoint.
        """
        return parent_of(self.path)

    @property
    def bundles(self) -> list[str]:
        """The names of the checkpoints that the run keeps, oldest first."""
        committed = set(self._checkpoints.committed())
        return [entry.name for entry in reversed(self._checkpoints.current()) if entry in committed]

    @property
    def skips(self) -> list[dict[str, Any]]:
        """For each skipped step, its "step", the "cause", and the "samples" that may be to blame."""
        records = self._ledger.steps(b'"skipped"')
        return [{"step": record["step"], **record["skipped"]} for record in records if "skipped" in record]

    @property
    def bad_samples(self) -> list[dict[str, Any]]:
        """The samples that `max_bad_samples` has let the run leave out.

        Each has the name of its "data" set, the index of the "sample", its "error", and how many "times" it was left
        out, as in several epochs.
        """
        return read_bad_samples(self.path)

    @property
    def tags(self) -> list[str]:
        """The names of all recorded metrics, such as "train/loss", sorted."""
        tags: set[str] = set()
        for records in self._ledger.values_in_blocks():
            tags.update(*(record["values"] for record in records))
        return sorted(tags)

    @garbage_collection.paused()
    def history(self, tag: str) -> list[tuple[int, float]]:
        """Return a metric's curve as [(step, value), ...].

        Steps count from 1, and each appears once however often it was replayed. A value that was not finite is NaN.

        Args:
            tag: One of `tags`. Any other gives an empty list.
        """
        curve = []
        for records in self._ledger.values_in_blocks(search_text(tag)):
            curve += _points(records, tag)
        return curve

    @garbage_collection.paused()
    def histories(self, tags: Iterable[str] | None = None) -> dict[str, list[tuple[int, float]]]:
        """Return the `history` of several metrics, by tag, in one pass over the ledger.

        Args:
            tags: The metrics to read. By default, all.
        """
        curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for tag in tags or ():
            curves[tag] = []
        for records in self._ledger.values_in_blocks():
            for record in records:
                step = record["step"]
                for tag, value in record["values"].items():
                    if tags is None or tag in curves:
                        curves[tag].append((step, math.nan if value is None else value))
        return dict(curves)

    def latest(self, tag: str) -> tuple[int, float] | None:
        """Return the last (step, value) of a metric without reading the rest, or None if it has no point.

        Args:
            tag: The metric's name.
        """
        for record in self._ledger.steps_backwards(search_text(tag)):
            if tag in record["values"]:
                return record["step"], nan_if_null(record["values"][tag])
        return None

    def weights(
        self, which: Which | list[Which] = "last", model: str | None = None, raw: bool = False
    ) -> dict[str, Any]:
        """Return a state dict for the plain model, whichever engine and however many ranks trained it.

        Args:
            which: "last", "best", a step, or a checkpoint's name. A list of them, oldest first, gives their mean.
            model: The model's name, if the run has several. By default, the first.
            raw: If the run keeps a moving average, that is returned. Pass True for the trained weights instead.

        Example:
            >>> with rs.Run("runs/averaged", verbose=False) as run:
            ...     data = rs.Loader(torch.randn(8, 2), batch_size=2)
            ...     model = run.fit(nn.Linear(2, 1), lambda net, x: net(x).square().mean(), train=data, save_every=2)
            >>> view = rs.read("runs/averaged")
            >>> view.choose(2, "last")
            [2, 4]
            >>> sorted(view.weights([2, 4]))  # The mean of the two.
            ['bias', 'weight']
        """
        wanted = which if isinstance(which, list) else [which]
        with garbage_collection.paused():
            if len(wanted) > 1:
                from resumable.history.averaging import mean_weights

                return mean_weights(_read_each(self, wanted, lambda folder: _weights_in(folder, model, raw)))
            return _read_each(self, [wanted[0]], lambda folder: _weights_in(folder, model, raw).load_all())[0]

    def lazy_weights(self, which: Which, model: str | None = None, raw: bool = False) -> dict[str, Any]:
        """Return {key: (shape, load)} for a state dict, where `load()` reads that one tensor. It saves memory.

        Args:
            which: "last", "best", a step, or a checkpoint's name.
            model: The model's name, if the run has several. By default, the first.
            raw: Pass True for the trained weights in place of their moving average.
        """
        return _read_each(self, [which], lambda folder: _weights_in(folder, model, raw).outline())[0]

    def choose(self, count: int, which: str = "best", by: str | None = None, mode: str = "min") -> list[Which]:
        """Return the steps of some of the kept checkpoints, oldest first, for `weights` to average.

        Args:
            count: How many.
            which: "best" for those with the best scores, or "last" for the newest, with none pruned between them.
            by: The tag of the score. By default it is the run's `monitor`, with the run's own `mode`.
            mode: With `by`: "min" if lower scores are better, or "max".

        Raises:
            ResumableError: If the run keeps fewer than `count` such checkpoints.
        """
        if which not in ("best", "last"):
            raise ResumableError(f'which must be "best" or "last", but got {which!r}.', kind="bad_choice")
        if mode not in ("min", "max"):
            raise ResumableError(f'mode must be "min" or "max", but got {mode!r}.', kind="bad_choice")
        if which == "best":
            steps = _distinct_steps(self._checkpoints.current())
            if not by:
                by, mode = self._monitored()
            steps = self._by_score(steps, by, mode)
            described = f"checkpoints with a {by}"
        else:
            steps = _distinct_steps(self._checkpoints.latest_in_a_row())
            described = "checkpoints in a row at its end"
        if len(steps) < count:
            raise ResumableError(
                f"The run keeps {len(steps)} {described}, not {count}. Ask for fewer, or train with "
                f"keep_{which}={count}.",
                kind="too_few_checkpoints",
            )
        return [*sorted(steps[:count])]

    def state(self, which: int | str = "last") -> dict[str, Any]:
        """Return a checkpoint's weights, optimizers, schedules, counters and tracked state.

        Plain attributes that the run has found by itself are left out, as they may hold the time.

        Args:
            which: "last", "best", a step, or a checkpoint's name.
        """
        return _read_each(self, [which], lambda folder: _open(folder).load_compared())[0]

    def info(self, which: int | str = "last") -> dict[str, Any]:
        """Return what a checkpoint's manifest says of the run, such as its "step", "settings" and "models".

        Args:
            which: "last", "best", a step, or a checkpoint's name.
        """
        return _read_each(self, [which], lambda folder: _open_without_torch(folder).manifest.info)[0]

    def digest(self, which: int | str = "last") -> str:
        """Return a hash of every bit of `state`. A run that was killed and resumed has the same as an unbroken one.

        Args:
            which: "last", "best", a step, or a checkpoint's name.
        """
        from resumable.storage.bundle.state_tree import digest

        return digest(self.state(which))

    @property
    def _ledger(self) -> Ledger:
        """A new one each time, as a live run adds files."""
        return Ledger(self.path)

    def _ending(self) -> Record:
        ledger = self._ledger
        return ledger.ending(ledger.last_start) or {}

    def _monitored(self) -> tuple[str, str]:
        starts = self.starts
        if not starts:
            raise ResumableError(
                f"{self.path} has no sound record of which score it monitors. Name a score with by=, or with --by on "
                "the command line.",
                kind="damaged_start",
            )
        settings = starts[-1]["settings"]
        return settings["monitor"], settings["mode"]

    def _by_score(self, steps: list[int], tag: str, mode: str) -> list[int]:
        """Those of the steps that have a finite score, best first."""
        scores = dict(self.history(tag))
        left_out = [dict(self.history(count_tag)) for count_tag in nonfinite_tags(tag)]
        standings = {}
        for step in sorted(steps):
            score = scores.get(step, math.nan)
            if math.isfinite(score):
                nonfinite = sum(counts.get(step, 0) for counts in left_out)
                standings[step] = standing_of(score, mode, nonfinite)
        return best_first(standings)


def read_without_torch(
    run: RunView, which: Which, model: str | None, raw: bool
) -> tuple[dict[str, Any], "dict[str, RawTensor] | None"]:
    """Return a checkpoint's `info`, and the bytes of its `weights`, or None for them if reading them takes torch.

    Args:
        run: The run.
        which: "last", "best", a step, or a checkpoint's name.
        model: The model's name, or None for the first.
        raw: Whether to ignore the moving average.
    """
    from resumable.history.saved_weights import SavedWeights

    def read_both(folder: Path) -> tuple[dict[str, Any], "dict[str, RawTensor] | None"]:
        bundle = _open_without_torch(folder)
        return bundle.manifest.info, SavedWeights(bundle, model, raw).read_all()

    with garbage_collection.paused():
        return _read_each(run, [which], read_both)[0]


def _read_each(run: RunView, wanted: list[Which], work: Callable[[Path], T]) -> list[T]:
    """Call `work` with each one's folder. No other checkpoint stands in, as its weights would pass for these."""
    checkpoints = Checkpoints(run.path)
    which = wanted[0]

    def attempt() -> list[T]:
        nonlocal which  # For the message.
        lookup = functools.cache(lambda: Lookup(checkpoints))
        results = []
        for which in wanted:
            entry = _find_last_or_best(run, which) if which in ("last", "best") else lookup().find(which)
            folder = checkpoints.path(entry)
            with well_formed(folder):
                results.append(work(folder))
        return results

    try:
        return retry_after_pruning([run.path], attempt)
    except (DamagedBundle, FileNotFoundError) as error:
        raise DamagedBundle(
            f"{run.path} has no sound checkpoint for {which!r}: {error}. Restore the files from a copy, or ask "
            "for another checkpoint by its step; `resumable verify` lists the sound ones."
        ) from error


def _find_last_or_best(run: RunView, which: Which) -> CheckpointId:
    checkpoints = Checkpoints(run.path)
    if which == "last":
        entries = checkpoints.readable()
        if not entries:
            raise ResumableError(
                f"{run.path} has no checkpoint yet. Try again after its first save.", kind="no_checkpoint"
            )
        return entries[0]
    best_step = run.progress.best_step
    entry = checkpoints.find(which, best_step)
    if entry.step != best_step and run.status != "running":
        # The level is that of the line which called a public method.
        warnings.warn(f"The best step, {best_step}, was never saved. Reading {entry.name}.", stacklevel=6)
    return entry


# These import on use, so that reading a run's status waits for neither torch nor NumPy.
def _open(folder: Path) -> "Bundle":
    from resumable.storage.bundle.reader import Bundle

    return Bundle(folder)


def _open_without_torch(folder: Path) -> "RawBundle":
    from resumable.storage.bundle.raw_reader import RawBundle

    return RawBundle(folder)


def _weights_in(folder: Path, model: str | None, raw: bool) -> "SavedWeights":
    from resumable.history.saved_weights import SavedWeights

    return SavedWeights(_open(folder), model, raw)


def _points(records: list[Record], tag: str) -> list[tuple[int, float]]:
    # This is `nan_if_null`, without the time of a call for each point.
    return [
        (record["step"], math.nan if (value := values[tag]) is None else value)
        for record in records
        if tag in (values := record["values"])
    ]


def _distinct_steps(entries: list[CheckpointId]) -> list[int]:
    return list(dict.fromkeys(entry.step for entry in entries))

"""What became of each cell of a study, or of any runs, read without their tensors."""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resumable.errors import DamagedBundle, NewerFormat, ResumableError
from resumable.history.ledger import Ledger, readable
from resumable.history.progress import Progress
from resumable.history.run_view import RunView, read
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.files import is_remote, locate
from resumable.storage.plain_values import Settings
from resumable.storage.secrets import Redactor
from resumable.tools.study import secrets
from resumable.tools.study.folder import FILE, Cell, Study

FINISHED = ("completed", "early_stopped")
_SEED = re.compile(r"(^|[._])seed$|(^|\.)seeds(\.|$)")
_RUN_NAME = re.compile(r"config\.((run|exp|experiment)_?)?name")  # From which a script builds its path.
_LONGEST_VALUE = 40


@dataclass
class Result:
    variant: str
    seed: str  # What it is paired by.
    path: Path
    state: str  # A run's status, or "diverged", "damaged", "missing" or "duplicate".
    cause: str | None = None
    view: RunView | None = None
    starts: list[dict[str, Any]] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    # What the user has set for this variant, by the name of the placeholder, option or config key.
    asked: dict[str, str] = field(default_factory=dict)
    parent: dict[str, Any] = field(default_factory=dict)  # Of a fork.

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    @property
    def start(self) -> dict[str, Any]:
        return self.starts[-1] if self.starts else {}

    @property
    def settings(self) -> Settings:
        return self.start.get("settings", {})

    @functools.cached_property
    def recipe(self) -> Settings:
        """The settings apart from seeds, the run's own path, and what changes nothing."""
        incidental = self.start.get("incidental", ())
        recipe = {
            key: value
            for key, value in self.settings.items()
            if not (key in incidental or _SEED.search(key) or (_RUN_NAME.fullmatch(key) and value == self.path.name))
        }
        changed = [start for start in self.starts if any(note.startswith("As intended") for note in start["notes"])]
        return recipe | ({"changed after step": sorted({s["progress"]["step"] for s in changed})} if changed else {})

    def value(self, metric: str, at: str) -> float | None:
        """The last one, or that of the step which the monitored score found best. Of a finished run only."""
        if self.state not in FINISHED or not self.view:
            return None
        if at == "last":
            # The stop record repeats the last scores. Should their own line be damaged, older ones must not stand in.
            scores = readable((self.start.get("stop") or {}).get("scores", {}))
            if metric in scores:
                return scores[metric]
            latest = self.view.latest(metric)
            return latest[1] if latest else None
        if metric != self.settings.get("monitor"):
            return dict(self.view.history(metric)).get(self.progress.best_step or 0)
        never_finite = self.progress.best_score is None and self.progress.stale_validations
        return math.nan if never_finite else self.progress.best_score


def collect(paths: Sequence[str]) -> list[Result]:
    """Of one study, or of runs. The baseline's come first."""
    folders = list(dict.fromkeys(map(locate, paths)))
    folders = [folder for folder in folders if not folder.is_file()] or folders  # A glob also finds a study's logs.
    studies = [folder for folder in folders if not is_remote(folder) and (folder / FILE).exists()]
    if not studies:
        return _grouped([_of_run(read(folder)) for folder in folders])
    if len(folders) > 1:
        raise ResumableError(
            f"{studies[0]} is a study. Report on one study, or on any number of runs.", kind="study_among_runs"
        )
    study = secrets.hidden(Study.read(studies[0]), keep_folders=True)
    return [_of_cell(Cell(study, variant, seed)) for variant in study.variants for seed in study.seeds]


def _of_run(view: RunView) -> Result:
    try:
        with well_formed(view.path / "ledger"):
            result = Result("", "", view.path, view.status, view.cause, view, view.starts, view.progress)
            result.parent = view.parent or {}
    except DamagedBundle as error:
        return Result("", "", view.path, "damaged", str(error))
    if result.state in FINISHED and result.start.get("start") != max(Ledger(view.path).starts, default=0):
        return Result("", "", view.path, "damaged", "the record of its last start, with its settings, cannot be read")
    # An earlier release may have stored credentials. They are neither shown nor set runs apart.
    redactor = Redactor(None)
    result.start["settings"] = redactor.value(result.settings)
    result.cause = result.cause and redactor.text(result.cause)
    if result.state == "failed" and re.match(r"(rank \d+: )?Diverged:", result.cause or ""):
        result.state, result.cause = "diverged", f"{result.progress.skips_in_a_row} steps in a row were skipped"
    return result


def _of_cell(cell: Cell) -> Result:
    try:
        result = _of_run(read(cell.run))
    except NewerFormat:
        raise
    except ResumableError:
        why = "the command made no run in {out}" if cell.is_done else "it has not begun"
        result = Result("", "", cell.run, "missing", why)
    result.variant, result.seed, result.asked = cell.variant, str(cell.seed), cell.asked
    if result.state not in FINISHED and cell.is_running:
        result.state, result.cause = "running", None
    elif (failure := cell.failure) and result.state not in ("diverged", "pruned"):
        cause = result.cause if result.state == "failed" else failure
        result.state, result.cause = "failed", f"{cause}; see {cell.log}"
    return result


def _grouped(results: list[Result]) -> list[Result]:
    """Runs with the same recipe are one variant, named by what sets it apart."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(json.dumps(result.recipe, sort_keys=True) if result.starts else "", []).append(result)
    unknown = groups.pop("", [])
    for result in unknown:
        result.variant, result.seed = "(settings unknown)", str(result.path)
    for name, group in zip(_names([group[0].recipe for group in groups.values()]), groups.values(), strict=True):
        first_with: dict[str, Result] = {}
        for result in group:
            result.variant, result.seed = name, _seeds(result.settings)
            result.asked = {key: _text(value) for key, value in result.recipe.items() if key.startswith("config.")}
            if result.state in FINISHED and (first := first_with.setdefault(result.seed, result)) is not result:
                result.state, result.cause = "duplicate", f"{result.path} has the settings and seeds of {first.path}"
    return [result for group in groups.values() for result in group] + unknown


def _names(recipes: list[Settings]) -> list[str]:
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    differing = [key for key in keys if any(recipe.get(key) != recipes[0].get(key) for recipe in recipes)]
    names: list[str] = []
    # Other settings, such as optimizer.lr, mostly repeat the config's.
    for shown in ([key for key in differing if key.startswith("config.")], differing):
        names = [
            " ".join(f"{key.removeprefix('config.')}={_text(recipe.get(key))[:_LONGEST_VALUE]}" for key in shown)
            or "all runs"
            for recipe in recipes
        ]
        if len(set(names)) == len(names):
            break
    counts = Counter(names)
    return [f"{name} (#{number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]


def _seeds(settings: Settings) -> str:
    """The run's seed, and any other that differs from it."""
    others = {
        f"{key.removeprefix('config.').removeprefix('seeds.')}={_text(value)}"
        for key, value in settings.items()
        if _SEED.search(key) and value not in (None, settings["seed"])
    }
    return " ".join([str(settings["seed"]), *sorted(others)])


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)

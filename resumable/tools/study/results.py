"""What became of each cell of a study, or of any runs, read without their tensors."""

import functools
import json
import math
import re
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
from resumable.tools.study.folder import STUDY_FILE, Cell, Study
from resumable.tools.study.run_labels import is_seed, seed_label, setting_text, variant_names

FINISHED = ("completed", "early_stopped")

_RUN_NAME = re.compile(r"config\.((run|exp|experiment)_?)?name")  # From which a script builds its path.
_DIVERGED = re.compile(r"(rank \d+: )?Diverged:")  # The stored cause of a run that ended with that error.


@dataclass(kw_only=True)
class Result:
    """What a report knows of one run.

    Args:
        path: The run's folder.
        state: The run's status, or "diverged", "damaged", "missing" or "duplicate".
        cause: Why it is in that state, if that is known.
        variant: The name of its variant.
        seed: Its seed as text, by which it is paired with a run of the baseline.
        view: The run, if it can be read.
        starts: The record of each start, as in `RunView.starts`.
        progress: Its counters.
        user_settings: What the user has set for its variant, by the name of the placeholder, option or config key.
        parent: Where it was forked from, as in `RunView.parent`. It is empty unless the run is a fork.
    """

    path: Path
    state: str
    cause: str | None = None
    variant: str = ""
    seed: str = ""
    view: RunView | None = None
    starts: list[dict[str, Any]] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    user_settings: dict[str, str] = field(default_factory=dict)
    parent: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    @property
    def is_finished(self) -> bool:
        """Whether the run came to its planned end. Only such runs count in a report's figures."""
        return self.state in FINISHED

    @property
    def last_start(self) -> dict[str, Any]:
        """The record of its latest start. It is empty if there is none."""
        return self.starts[-1] if self.starts else {}

    @property
    def settings(self) -> Settings:
        """The settings of its latest start."""
        return self.last_start.get("settings", {})

    @property
    def final_scores(self) -> dict[str, Any]:
        """The last validation scores, as the record of its stop repeats them."""
        stop = self.last_start.get("stop") or {}
        return stop.get("scores", {})

    @functools.cached_property
    def recipe(self) -> Settings:
        """What the runs of one variant share: the settings apart from seeds, paths, and what changes nothing."""
        incidental = self.last_start.get("incidental", ())
        recipe = {}
        for key, value in self.settings.items():
            is_own_name = _RUN_NAME.fullmatch(key) and value == self.path.name
            if not (key in incidental or is_seed(key) or is_own_name):
                recipe[key] = value
        # A run that changed its settings on the way is not like one that had them from the beginning.
        if changes := self.starts_with_note("As intended"):
            recipe["changed after step"] = sorted({start["progress"]["step"] for start in changes})
        return recipe

    def starts_with_note(self, beginning: str) -> list[dict[str, Any]]:
        """The records of the starts that have a certain note.

        Args:
            beginning: The first words of the note, as the ledger stores them.
        """
        return [start for start in self.starts if any(note.startswith(beginning) for note in start["notes"])]

    def value(self, metric: str, at: str) -> float | None:
        """The run's value of a metric, or None if it has none or has not finished.

        Args:
            metric: A tag, such as "valid/loss".
            at: "last" for the last value, or "best" for that of the step which the monitored score found best.
        """
        if not self.is_finished or not self.view:
            return None
        if at == "last":
            # The stop's record comes first. Should the scores' own line be damaged, older ones must not stand in.
            scores = readable(self.final_scores)
            if metric in scores:
                return scores[metric]
            latest = self.view.latest(metric)
            return latest[1] if latest else None
        if metric != self.settings.get("monitor"):
            values_by_step = dict(self.view.history(metric))
            return values_by_step.get(self.progress.best_step or 0)
        was_never_finite = self.progress.best_score is None and self.progress.stale_validations
        return math.nan if was_never_finite else self.progress.best_score


def collect(paths: Sequence[str]) -> list[Result]:
    """Read the results of one study, or of any runs, variant by variant. The baseline's come first.

    Args:
        paths: A study's folder, or the folders or URLs of runs. Runs are grouped into variants by their settings.
    """
    locations = list(dict.fromkeys(map(locate, paths)))
    # A shell's glob also finds a study's logs.
    folders = [location for location in locations if not location.is_file()] or locations
    studies = [folder for folder in folders if not is_remote(folder) and (folder / STUDY_FILE).exists()]
    if not studies:
        return _group_into_variants([_result_of_run(read(folder)) for folder in folders])
    if len(folders) > 1:
        raise ResumableError(
            f"{studies[0]} is a study, but {len(folders)} folders were given. Report on one study, or on any number "
            "of runs.",
            kind="study_among_runs",
        )
    study = secrets.hidden(Study.read(studies[0]), keep_folders=True)
    return [_result_of_cell(Cell(study, variant, seed)) for variant in study.variants for seed in study.seeds]


def _result_of_run(view: RunView) -> Result:
    try:
        with well_formed(view.path / "ledger"):
            result = Result(
                path=view.path,
                state=view.status,
                cause=view.cause,
                view=view,
                starts=view.starts,
                progress=view.progress,
                parent=view.parent or {},
            )
    except DamagedBundle as error:
        return Result(path=view.path, state="damaged", cause=str(error))
    if result.is_finished and result.last_start.get("start") != max(Ledger(view.path).starts, default=0):
        cause = "the record of its last start, with its settings, cannot be read"
        return Result(path=view.path, state="damaged", cause=cause)

    # An earlier release may have stored credentials. They are not shown, and do not set runs apart.
    redactor = Redactor(None)
    result.last_start["settings"] = redactor.value(result.settings)
    if result.cause:
        result.cause = redactor.text(result.cause)

    if result.state == "failed" and _DIVERGED.match(result.cause or ""):
        result.state = "diverged"
        result.cause = f"{result.progress.skips_in_a_row} steps in a row were skipped"
    return result


def _result_of_cell(cell: Cell) -> Result:
    try:
        result = _result_of_run(read(cell.run))
    except NewerFormat:
        raise
    except ResumableError:
        cause = "the command made no run in {out}" if cell.is_done else "it has not begun"
        result = Result(path=cell.run, state="missing", cause=cause)
    result.variant = cell.variant
    result.seed = str(cell.seed)
    result.user_settings = cell.user_settings

    # The command also does work before and after its run, which only the cell knows of.
    if not result.is_finished and cell.is_running:
        result.state = "running"
        result.cause = None
    elif (failure := cell.failure) and result.state not in ("diverged", "pruned"):
        cause_of_failure = result.cause if result.state == "failed" else failure
        result.state = "failed"
        result.cause = f"{cause_of_failure}; see {cell.log}"
    return result


def _group_into_variants(results: list[Result]) -> list[Result]:
    """Make runs with the same recipe one variant, named by what sets it apart. Runs without settings come last."""
    by_recipe: dict[str, list[Result]] = {}
    unknown = []
    for result in results:
        if result.starts:
            by_recipe.setdefault(json.dumps(result.recipe, sort_keys=True), []).append(result)
        else:
            result.variant = "(settings unknown)"
            result.seed = str(result.path)
            unknown.append(result)

    groups = list(by_recipe.values())
    names = variant_names([group[0].recipe for group in groups])
    ordered = []
    for name, group in zip(names, groups, strict=True):
        for result in group:
            result.variant = name
            result.seed = seed_label(result.settings)
            result.user_settings = _config_as_text(result.recipe)
        _mark_duplicates(group)
        ordered += group
    return ordered + unknown


def _config_as_text(recipe: Settings) -> dict[str, str]:
    return {key: setting_text(value) for key, value in recipe.items() if key.startswith("config.")}


def _mark_duplicates(group: list[Result]) -> None:
    """Of a variant's finished runs with one seed, only the first counts."""
    first_by_seed: dict[str, Result] = {}
    for result in group:
        if not result.is_finished:
            continue
        first = first_by_seed.setdefault(result.seed, result)
        if first is not result:
            result.state = "duplicate"
            result.cause = f"{result.path} has the settings and seeds of {first.path}"

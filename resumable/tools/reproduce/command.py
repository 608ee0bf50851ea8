"""`rs.reproduce`: fork a run into a scratch folder, train leg after leg, and compare."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from resumable.errors import ResumableError
from resumable.history.bad_samples import copy_bad_samples
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.fork import fork
from resumable.history.ledger import Ledger
from resumable.history.run_view import RunView, read
from resumable.lifecycle.reproduction_plan import Plan, Scratch
from resumable.storage.bundle.manifest import Manifest
from resumable.storage.files import is_remote, list_names
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable
from resumable.tools.inputs import Inputs
from resumable.tools.reproduce import changes, statement
from resumable.tools.reproduce.comparison import Comparison
from resumable.tools.reproduce.output_files import output_files, putting_back
from resumable.tools.reproduce.stretch import StartsOfHistory, Stretch, choose_stretch
from resumable.tools.reproduce.variables import has_learnt_state
from resumable.tools.script_command import Command, ScriptCommand


@dataclass(frozen=True)
class Reproduction:
    """What `rs.reproduce` has found. See there for an example.

    Args:
        exact: Whether every metric and all state had the run's bits.
        message: If so, a statement of what was reproduced, and on what. Otherwise, what differs and what has changed.
        steps: The step that the training went on from, and the last that it was to take.
        step: The first step whose metrics differ, or else whose checkpoint does. None if nothing differs.
        metrics: The tags of the metrics that differ at that step.
        tensors: The names of those that differ in the next checkpoint, furthest apart first.
        changes: What is not as it was, under "Code", "Settings", "Data", "Versions" and "Hardware".
    """

    exact: bool
    message: str
    steps: tuple[int, int]
    step: int | None
    metrics: tuple[str, ...]
    tensors: tuple[str, ...]
    changes: dict[str, list[str]]


def reproduce(
    run: str | PathLike[str],
    command: Command,
    *,
    first: int | None = None,
    last: int | None = None,
    whole: bool = False,
    ignore: Sequence[str] = (),
    scratch: str | PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    say: Callable[[str], None] = lambda text: None,
) -> Reproduction:
    """Train a stretch of a run again in a scratch folder, and compare every step's metrics and the state, bit for bit.

    By default it takes the shortest stretch between two kept checkpoints. The run is only read, and may still be going.

    Args:
        run: The run's folder or URL.
        command: What started its script, as one string or a list of words, with `{out}` where the run's folder goes.
            It gets no shell, and may use a launcher such as torchrun.
        first: The step to go on from: 0, or one with a kept checkpoint. By default, the last such before `last`.
        last: The last step to train. By default, the next one with a kept checkpoint.
        whole: Whether to train from the beginning to the run's last checkpoint.
        ignore: The metrics and variables that are bound to differ, such as timings. They may have `*` in them.
        scratch: A new folder to train in, which is then kept. By default it is a temporary one.
        storage_options: For a URL, the options of its fsspec file system.
        say: Called with a line of text before each launch, for example `print`.

    Returns:
        Whether the bits were the same and, if not, where they first differ and what has changed.

    Raises:
        ResumableError: The run lacks these steps or is damaged, or the script crashes.

    Example:
        >>> found = rs.reproduce("runs/a", "python train.py --out {out} --resume", whole=True)  # doctest: +SKIP
        >>> found.exact, found.step, found.changes  # doctest: +SKIP
        (False, 17, {'Data': ['sample 412 has changed, which step 17 trains on']})
    """
    script = ScriptCommand(command)
    original = read(run, storage_options)
    starts = StartsOfHistory(original.path)
    with _scratch_folder(scratch, original.path) as folder:

        def prepare() -> _Reproducer:
            stretch = choose_stretch(original.path, starts, first, last, whole)
            return _Reproducer(original, starts, stretch, folder, [ignore] if isinstance(ignore, str) else ignore)

        reproducer = retry_after_pruning([original.path], prepare)
        with reproducer.sparing_output_files():
            reproducer.train(script, say)
        return reproducer.conclude()


@contextlib.contextmanager
def _scratch_folder(given: str | PathLike[str] | None, run: Path) -> Iterator[Scratch]:
    if given is None:
        with tempfile.TemporaryDirectory(prefix="resumable-reproduce-") as temporary:
            yield Scratch(Path(temporary).resolve())
        return
    folder = Path(given).expanduser().resolve()
    is_in_run = not is_remote(run) and folder.is_relative_to(run.resolve())
    if "://" in str(given) or is_in_run or folder.is_file() or list_names(folder):
        raise ResumableError(
            f"The scratch folder must be a new or empty one on a disk, outside the run, but got {given}.",
            kind="bad_scratch",
        )
    folder.mkdir(parents=True, exist_ok=True)
    yield Scratch(folder)


class _Reproducer:
    """One reproduction. Making it takes all that it needs from the original, which may prune that at any time."""

    def __init__(
        self, original: RunView, starts: StartsOfHistory, stretch: Stretch, scratch: Scratch, ignore: Sequence[str]
    ) -> None:
        self._original = original
        self._starts = starts
        self._stretch = stretch
        self._scratch = scratch
        self._launches = 0
        self._has_arrived = False  # At the end of the latest leg.
        self._found = Comparison(original.path, stretch.first, stretch.last, ignore)
        self._ends = {step: self._secure(step) for step in stretch.leg_ends if step in stretch.checkpoints}
        self._outputs: dict[Path, bool] = {}
        newest = [Checkpoints(original.path).path(each) for _, each in sorted(stretch.checkpoints.items())[-1:]]
        for folder in [manifest.folder for manifest in self._ends.values()] or newest:
            self._outputs |= output_files(folder)
        if stretch.first:
            fork(original.path, scratch.fork, at=stretch.checkpoints[stretch.first].name)
        else:
            scratch.fork.mkdir()
            copy_bad_samples(original.path, scratch.fork)

    def sparing_output_files(self) -> contextlib.AbstractContextManager[None]:
        """Return a context after which the original's output files are as they are now."""
        return putting_back(
            self._outputs, self._original.path, self._original.status == "running", self._scratch.folder
        )

    def train(self, script: ScriptCommand, say: Callable[[str], None]) -> None:
        """Take the legs, until one differs or the script's training ends."""
        found = self._found
        for end in self._stretch.leg_ends:
            say(f"Training from step {found.reached:,} to step {end:,} again...")
            self._has_arrived = self._take_leg(script, end)
            if self._has_arrived and end in self._ends:
                checkpoints = Checkpoints(self._scratch.run)
                found.compare_state(end, self._ends[end].folder, checkpoints.path(checkpoints.find(end, None)))
            if found.has_difference or not self._has_arrived:
                return

    def conclude(self) -> Reproduction:
        """Say what `train` has found."""
        found = self._found
        stretch = self._stretch
        is_exact = self._has_arrived and not found.has_difference
        if is_exact:
            self._require_evidence()
        step = found.parts_at or found.state_differs_at
        present = Inputs.of(read(self._scratch.run).starts[-1])
        changed = self._changes(present, up_to=step or stretch.last, is_public=is_exact)
        if is_exact:
            name = f"the run {self._original.path.absolute().name}"
            lines = list(statement.reproduced(name, stretch, found, present, changed))
        else:
            lines = [*statement.not_reproduced(str(self._original.path), stretch, found, changed)]
            lines += self._likely_causes(changed)
        redactor = Redactor(None)
        message = "\n".join(printable(redactor.text(line)) for line in lines)
        steps = stretch.first, stretch.last
        tensors = (*found.tensors, *found.variables)
        return Reproduction(is_exact, message, steps, step, tuple(found.values), tensors, changed)

    def _require_evidence(self) -> None:
        """A learning rate, or weights that nothing trains, would be the same whatever the script has computed."""
        found = self._found
        has_results = any("lr" not in tag.split("/") for tag in found.tags)
        if not (has_results or any(has_learnt_state(self._ends[step].folder) for step in found.checkpoints)):
            raise ResumableError(
                "Nothing differs, but no result of these steps was compared: they have no metric, and no checkpoint "
                "with trained state. Let the script log a number that depends on its results, or end at a checkpoint.",
                kind="nothing_to_compare",
            )

    def _secure(self, step: int) -> Manifest:
        """Make sure now, and not after the training, that the original's checkpoint is sound and will stay."""
        run = self._original.path
        checkpoint = self._stretch.checkpoints[step]
        if self._original.status == "running":
            copy = self._scratch.folder / f"original-{checkpoint.name}"
            fork(run, copy, at=checkpoint.name)
            run = copy
        manifest = Manifest.read(Checkpoints(run).path(checkpoint))
        manifest.verify()
        return manifest

    def _take_leg(self, script: ScriptCommand, end: int) -> bool:
        """Launch the script, and compare its steps. Returns whether it has got to the `end`, and saved that."""
        found = self._found
        original = self._original.path
        plan = Plan(
            original=str(original if is_remote(original) else original.resolve()),
            launch=0,
            last_step=end,
            stops_before_validation=end in self._ends and bool(self._ends[end].info.get("owes_validation")),
            first_start=self._starts.records[0],
            data_checksums={str(step): each.data for step, each in found.expected.items() if each.data},
        )
        log = self._scratch.folder / "log"
        while True:
            step_before = found.reached
            starts_before = Ledger(self._scratch.run).last_start
            self._launches += 1
            script.run_to_end(self._scratch.out, self._scratch.write_plan(plan._replace(launch=self._launches)), log)
            status = self._status_of_launch(starts_before)
            is_over = status in ("completed", "early_stopped") or bool(self._scratch.reports("end"))
            saved = [each.step for each in Checkpoints(self._scratch.run).committed() if not each.weights_only]
            has_arrived = end in saved and (is_over or status == "preempted")
            has_validated = has_arrived and not plan.stops_before_validation
            found.compare_steps(self._scratch.run, self._stretch.first, end, has_validated)
            if has_arrived:
                return True
            if found.has_difference or (is_over and found.reached < end):
                return False
            if status != "preempted" or found.reached == step_before:  # Otherwise its own time limit has ended it.
                raise ResumableError(
                    f"The script ended before it had trained and saved step {end:,}. Its last lines:\n"
                    f"{script.last_lines(log)}",
                    kind="script_ended",
                )

    def _status_of_launch(self, starts_before: int) -> str | None:
        """How the script has ended. None if it has not come as far as to start its run, or was killed."""
        ledger = Ledger(self._scratch.run)
        ending = ledger.ending(ledger.last_start) if ledger.last_start > starts_before else None
        return ending["status"] if ending else None

    def _changes(self, present: Inputs, up_to: int, is_public: bool) -> dict[str, list[str]]:
        originals = [Inputs.of(start) for start in self._starts.of_steps(self._stretch.first, up_to)]
        found = {
            "Code": changes.changed_code(originals, present, self._scratch, is_public),
            **changes.changed_settings(self._scratch, is_public),
            **changes.changed_environment(originals, present, is_public),
        }
        if other_data := self._found.other_data:
            found["Data"].insert(0, changes.changed_sample(*other_data, self._scratch))
        return {heading: sentences for heading, sentences in found.items() if sentences}

    def _likely_causes(self, changed: Mapping[str, list[str]]) -> Iterator[str]:
        stretch = self._stretch
        added = self._scratch.run.relative_to(self._scratch.out).parts
        if added and self._original.path.absolute().parts[-len(added) :] != added:
            yield f"The script's first run, in {{out}}/{'/'.join(added)}, was taken for this one."
        if kernels := self._original.inexact_kernels:
            yield f"The run has used {', '.join(kernels)}, with no deterministic form, so its bits were not promised."
        elif any(not start.get("environment", {}).get("deterministic", True) for start in self._starts.records):
            yield "The run had deterministic=False, so its bits were not promised."
        elif not changed and self._found.has_difference:
            yield (
                "If `resumable check` finds the script exact, a machine has computed wrongly, or the script reads "
                "something that no run records. Reproducing the steps on another machine shows which result is wrong."
            )
        for step in self._starts.changes_of_conditions():
            if step < stretch.last and step >= stretch.first:
                yield (
                    f"The run's settings, ranks or engine changed after step {step:,}. The steps before and after "
                    "that each need the command that they had."
                )

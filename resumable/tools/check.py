"""Proof that a training script resumes exactly: for `resumable check`, and for your own tests."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resumable.errors import ResumableError
from resumable.lifecycle.check_plan import instructions
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable

__all__ = ["Verdict", "assert_resumes_exactly", "check"]

Command = str | Sequence[str | os.PathLike[str]]
Trace = list[dict[str, Any]]

_LINES_SHOWN, _PARTS_SHOWN = 40, 6
_RANDOM = "an unseeded generator such as np.random.default_rng(), the clock, or the order of a set or of a folder"
_TRACK = "Register it with run.track(name, value), or derive it from step.number."
# By where the first difference shows: between two unbroken runs, and after a resume.
_UNSTEADY = {
    "start": f"The initial state differs. Build the model inside `with rs.Run(...)`, and look for {_RANDOM}.",
    "batch": f"The data differs. In the data set and its collation, look for {_RANDOM}.",
    "loss": f"The batches are the same. In the model and the loss, look for {_RANDOM}, or deterministic=False.",
    "rest": f"The losses are the same. In the code that writes these parts, look for {_RANDOM}.",
}
_FORGETFUL = {
    "start": "This state does not come back as it was saved. Check that load_state_dict undoes state_dict.",
    "batch": "The data set or its collation keeps state, such as a counter, a cache or a generator of its own. "
    "Draw on the global generators instead.",
    "loss": f"The batches are the same, so the model or the loss keeps state, such as a plain attribute. {_TRACK}",
    "rest": f"The losses are the same, so the loop, optimizer or a metric keeps state, such as a counter. {_TRACK}",
}


@dataclass(frozen=True)
class Verdict:
    """If not `exact`: the first `step` that differs, its `parts` that do, and whether the script is `deterministic`."""

    exact: bool
    message: str
    step: int | None = None
    parts: tuple[str, ...] = ()
    deterministic: bool = True


def assert_resumes_exactly(command: Command, *, steps: int = 20) -> None:
    if not (verdict := check(command, steps=steps)).exact:
        raise AssertionError(verdict.message)


def check(command: Command, *, steps: int = 20, say: Callable[[str], None] = lambda text: None) -> Verdict:
    """Run the first `steps` of a script twice unbroken and once with SIGKILLs, with a scratch folder for `{out}`."""
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    if not any("{out}" in word for word in words):
        raise ResumableError(
            "The command needs {out} where the run's folder goes: python train.py --out {out} --resume",
            kind="needs_placeholder",
        )
    if steps < 2:
        raise ResumableError(f"A check needs at least 2 steps, not {steps}.", kind="too_few_steps")
    say(f"Running up to {steps} steps, unbroken...")
    reference = _traced(words, steps, [])
    last = max(record["step"] for record in reference)
    if last < 2:
        raise ResumableError(f"A check needs at least 2 steps, and the script took {last}.", kind="too_few_steps")
    say("Again, unbroken...")
    if difference := _first_difference(reference, _traced(words, steps, [])):
        return _failure("two unbroken runs differ, so the script is not deterministic", _UNSTEADY, *difference)

    epoch_ends = [record["step"] for record in reference if record["epoch"] and record["step"] < last]
    saves = sorted({1, min(epoch_ends, default=last // 2), max(1, last * 3 // 4)})
    say(f"Again, with {len(saves)} SIGKILLs...")
    if difference := _first_difference(reference, _traced(words, steps, saves)):
        return _failure("a resumed run differs, so there is state that no bundle holds", _FORGETFUL, *difference)
    validated = any(name.startswith("value ") and "value train/" not in name for r in reference for name in r["parts"])
    unseen = [what for what, seen in (("an epoch's end", epoch_ends), ("a validation", validated)) if not seen]
    return Verdict(
        True,
        f"Exact: batches, metrics and state had the same bits at each of {last} steps, in two unbroken runs and in one "
        f"that was killed and resumed from steps {', '.join(map(str, saves))}."
        + f" These steps did not include {' or '.join(unseen)}; more steps would check that too."
        * bool(unseen),
    )


def _traced(words: list[str], steps: int, saves: list[int]) -> Trace:
    with tempfile.TemporaryDirectory(prefix="resumable-check-") as scratch:
        folder, trace = Path(scratch).resolve(), Trace()
        command = [word.replace("{out}", str(folder / "run")) for word in words]
        # A launcher with restarts of its own may get through several starts in one launch.
        while (starts := max((record["start"] for record in trace), default=0)) <= len(saves):
            log = _launch(command, os.environ | instructions(folder, steps, saves), folder / "log")
            traces = (path.read_text().splitlines() for path in sorted(folder.glob("trace-*")))
            trace = [json.loads(line) for lines in traces for line in lines]
            newest = max(trace, key=lambda record: (record["start"], record["step"]), default={"start": 0, "step": 0})
            was_killed = (
                newest["start"] <= len(saves) and newest["step"] > saves[newest["start"] - 1] if trace else False
            )
            if newest["start"] == starts or not (was_killed or (folder / "finished").exists()):
                hint = " Does it pass resume=True to rs.Run?" if starts else ""
                raise ResumableError(
                    f"The script ended before the check did.{hint} Its last lines:\n{log}", kind="script_ended"
                )
            if not was_killed:
                break
        return trace


def _launch(command: list[str], environment: dict[str, str], log: Path) -> str:
    try:
        with log.open("wb") as file:
            job = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    except OSError as error:
        raise ResumableError(printable(f"{command[0]} cannot be started: {error}"), kind="not_a_program") from error
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(job.wait)
        cleanup.callback(job.terminate)
        job.wait()
    own, _, _ = log.read_text(errors="replace").partition(
        "failed (exitcode:"
    )  # torchrun's report would bury the error.
    redactor = Redactor(None)
    redactor.value(command)  # So that it knows the command's credentials, which a script may print.
    return "\n".join(f"| {printable(redactor.text(line))}" for line in own.splitlines()[-_LINES_SHOWN:])


def _first_difference(reference: Trace, other: Trace) -> tuple[int, str, list[str]] | None:
    """The step, where in it the difference first shows, and the parts that differ."""
    expected = {(record["step"], record["rank"]): record["parts"] for record in reference}
    differing: dict[tuple[int, int, bool], list[str]] = {}
    for record in other:
        theirs, ours = expected.get((record["step"], record["rank"]), {}), record["parts"]
        names = ours if record["begins"] else theirs | ours
        if parts := [name for name in names if theirs.get(name) != ours.get(name)]:
            differing.setdefault((record["start"], record["step"], record["begins"]), []).extend(parts)
    if not differing:
        lengths = [max(record["step"] for record in trace) for trace in (reference, other)]
        return (min(lengths), "rest", ["when the run ends"]) if lengths[0] != lengths[1] else None
    (_, step, begins), parts = min(differing.items())
    loss = any(name.startswith("value train/") and name.endswith("/loss") for name in parts)
    where = "start" if begins else "batch" if "batch" in parts else "loss" if loss else "rest"
    return step, where, [name.removeprefix("value ") for name in dict.fromkeys(parts)]


def _failure(finding: str, causes: dict[str, str], step: int, where: str, parts: list[str]) -> Verdict:
    shown = ", ".join(parts[:_PARTS_SHOWN]) + f", and {len(parts) - _PARTS_SHOWN} more" * (len(parts) > _PARTS_SHOWN)
    message = f"NOT EXACT: {finding}.\n  First at step {step}, in: {printable(shown)}.\n  Likely cause: {causes[where]}"
    return Verdict(False, message, step, tuple(parts), deterministic=causes is _FORGETFUL)

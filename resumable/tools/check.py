"""Proof that a training script resumes exactly: for `resumable check`, and for your own tests."""

from collections.abc import Callable
from dataclasses import dataclass

from resumable.errors import ResumableError
from resumable.terminal_text import printable
from resumable.tools.check_traces import Mismatch, Stage, Trace, first_mismatch, last_step, trace_script
from resumable.tools.script_command import Command, ScriptCommand

__all__ = ["Verdict", "assert_resumes_exactly", "check"]

_PARTS_SHOWN = 6
_RANDOM = "an unseeded generator such as np.random.default_rng(), the clock, or the order of a set or of a folder"
_TRACK = "Register it with run.track(name, value), or derive it from step.number."
# The likely cause when two unbroken runs differ, by where the difference first shows.
_CAUSES_OF_NONDETERMINISM = {
    Stage.START: f"The initial state differs. Build the model inside `with rs.Run(...)`, and look for {_RANDOM}.",
    Stage.BATCH: f"The data differs. In the data set and its collation, look for {_RANDOM}.",
    Stage.LOSS: f"The batches are the same. In the model and the loss, look for {_RANDOM}, or deterministic=False.",
    Stage.REST: f"The losses are the same. In the code that writes these parts, look for {_RANDOM}.",
}
# The likely cause when only the resumed run differs.
_CAUSES_OF_LOST_STATE = {
    Stage.START: "This state does not come back as it was saved. Check that load_state_dict undoes state_dict.",
    Stage.BATCH: "The data set or its collation keeps state, such as a counter or a cache of augmented samples. "
    "Let each sample depend on its index and the epoch alone.",
    Stage.LOSS: f"The batches are the same, so the loss depends on state that the run cannot see. {_TRACK}",
    Stage.REST: f"The losses are the same, so the loop or a metric keeps state, such as a counter. {_TRACK}",
}


@dataclass(frozen=True)
class Verdict:
    """What `check` found out about a script.

    Args:
        exact: Whether the killed and resumed run had the bits of the unbroken runs, at every step.
        message: The finding in words. If the script is not exact, it names the likely cause.
        step: The first step that differs, where 0 is the initial state. It is None if the script is exact.
        parts: What differs at that step, such as "batch", "train/loss" or "model weight".
        deterministic: False if even two unbroken runs differ, or may differ because a kernel has no deterministic
            form. Resuming was then not tried.

    Example:
        >>> verdict = rs.testing.check("python forgetful.py --out {out} --resume")  # doctest: +SKIP
        >>> verdict.exact, verdict.deterministic, verdict.step  # doctest: +SKIP
        (False, True, 2)
    """

    exact: bool
    message: str
    step: int | None = None
    parts: tuple[str, ...] = ()
    deterministic: bool = True


def assert_resumes_exactly(command: Command, *, steps: int = 20) -> None:
    """Fail a test unless a training script ends on the same bits when it is killed and resumed. See `check`.

    Args:
        command: The command that starts the script, as one string or a list of words, with `{out}` where the run's
            folder goes. The script must pass `resume=True` to `rs.Run`.
        steps: How many steps to compare, at least 2.

    Raises:
        AssertionError: The script is not exact. The message names the first difference and its likely cause.
        ResumableError: The script cannot be checked, for example because it crashes.

    Example:
        >>> rs.testing.assert_resumes_exactly("python train.py --out {out} --resume", steps=10)  # doctest: +SKIP
    """
    verdict = check(command, steps=steps)
    if not verdict.exact:
        raise AssertionError(verdict.message)


def check(command: Command, *, steps: int = 20, say: Callable[[str], None] = lambda text: None) -> Verdict:
    """Find out whether a training script ends on the same bits when it is killed and resumed.

    The script's first steps are run three times: twice unbroken, and once with up to three SIGKILLs. The batches,
    metrics and state are compared after every step. The runs go to scratch folders, which are deleted afterwards.

    Args:
        command: The command that starts the script, as one string or a list of words, with `{out}` where the run's
            folder goes. It gets no shell, and may use a launcher such as torchrun. The script must pass
            `resume=True` to `rs.Run`.
        steps: How many steps to compare, at least 2. Choose enough to include an epoch's end and a validation.
        say: Called with a line of text before each of the three runs, for example `print`.

    Returns:
        Whether the script is exact and, if not, where it first differs.

    Raises:
        ResumableError: The script cannot be checked, for example because it crashes.

    Example:
        >>> verdict = rs.testing.check(["python", "train.py", "--out", "{out}", "--resume"])  # doctest: +SKIP
        >>> verdict.exact  # doctest: +SKIP
        True
    """
    script = ScriptCommand(command)
    if steps < 2:
        raise ResumableError(f"A check needs at least 2 steps, not {steps}. The default is 20.", kind="too_few_steps")

    say(f"Running up to {steps} steps, unbroken...")
    reference = trace_script(script, steps, save_steps=[])
    steps_taken = last_step(reference)
    if steps_taken < 2:
        raise ResumableError(
            f"A check needs at least 2 steps, and the script took {steps_taken}. Give it more data or more epochs.",
            kind="too_few_steps",
        )

    if verdict := _not_promised(reference):
        return verdict

    say("Again, unbroken...")
    if mismatch := first_mismatch(reference, trace_script(script, steps, save_steps=[])):
        return _not_exact(mismatch, deterministic=False)

    save_steps = _choose_save_steps(reference)
    say(f"Again, with {len(save_steps)} SIGKILLs...")
    if mismatch := first_mismatch(reference, trace_script(script, steps, save_steps)):
        return _not_exact(mismatch, deterministic=True)
    return _exact(reference, save_steps)


def _choose_save_steps(reference: Trace) -> list[int]:
    """The steps to resume from: the first, an epoch's end (or else the middle), and a late one."""
    steps_taken = last_step(reference)
    middle = _first_epoch_end(reference)
    if middle is None:
        middle = steps_taken // 2
    late = max(1, steps_taken * 3 // 4)
    return sorted({1, middle, late})


def _first_epoch_end(trace: Trace) -> int | None:
    """The step that ends the first epoch, if another step follows it."""
    steps_taken = last_step(trace)
    later_steps = [record["step"] for record in trace if record["epoch"] and record["step"] < steps_taken]
    return min(later_steps, default=None)


def _has_validation(trace: Trace) -> bool:
    for record in trace:
        for name in record["parts"]:
            if name.startswith("value ") and "value train/" not in name:
                return True
    return False


def _exact(reference: Trace, save_steps: list[int]) -> Verdict:
    message = (
        f"Exact: batches, metrics and state had the same bits at each of {last_step(reference)} steps, in two unbroken "
        f"runs and in one that was killed and resumed from steps {', '.join(map(str, save_steps))}."
    )
    unseen = []
    if _first_epoch_end(reference) is None:
        unseen.append("an epoch's end")
    if not _has_validation(reference):
        unseen.append("a validation")
    if unseen:
        message += f" These steps did not include {' or '.join(unseen)}; more steps would check that too."
    return Verdict(exact=True, message=message)


def _not_promised(trace: Trace) -> Verdict | None:
    """A kernel that adds in any order may give the same bits a few times, so comparing runs would prove nothing."""
    kernels = sorted({kernel for record in trace for kernel in record["kernels"]})
    if not kernels:
        return None
    step = min(record["step"] for record in trace if record["kernels"])
    message = (
        f"NOT EXACT: this script's bits cannot be promised, as it runs a kernel with no deterministic form.\n"
        f"  First at step {step}, in: {printable(', '.join(kernels))}.\n"
        "  Replace the operation that calls it. With deterministic=True, the traceback shows where that is."
    )
    return Verdict(exact=False, message=message, step=step, parts=tuple(kernels), deterministic=False)


def _not_exact(mismatch: Mismatch, deterministic: bool) -> Verdict:
    if deterministic:
        finding = "a resumed run differs, so there is state that no checkpoint holds"
        cause = _CAUSES_OF_LOST_STATE[mismatch.stage]
    else:
        finding = "two unbroken runs differ, so the script is not deterministic"
        cause = _CAUSES_OF_NONDETERMINISM[mismatch.stage]
    shown = ", ".join(mismatch.parts[:_PARTS_SHOWN])
    if len(mismatch.parts) > _PARTS_SHOWN:
        shown += f", and {len(mismatch.parts) - _PARTS_SHOWN} more"
    message = (
        f"NOT EXACT: {finding}.\n  First at step {mismatch.step}, in: {printable(shown)}.\n  Likely cause: {cause}"
    )
    return Verdict(
        exact=False, message=message, step=mismatch.step, parts=tuple(mismatch.parts), deterministic=deterministic
    )

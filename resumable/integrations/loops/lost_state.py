"""State that no checkpoint holds, and that a resume would not make again either.

After the run's first step it is refused. If it appears later, the run says that it is not exact.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from resumable.data.passes import StandIn
from resumable.integrations.loops.level import Level
from resumable.integrations.loops.side_readers import SideReaders
from resumable.integrations.loops.variables import Variables
from resumable.lifecycle.state.script.provider import ScriptState
from resumable.objects.copies import next_hook, scripts_hooks
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.ownership import package_of

# What each is, and what to write.
OPEN_GRAPH = "graph that is sent backward only after the next update. Compute it in the step that uses it."
_RUNNING_ITERATOR = (
    "running iterator, whose position cannot be read. Wrap the loader that it reads, as in iter(run.loop(loader)) or "
    "forever(run.loop(loader)); or let the `for` statement take its items: run.loop(zip(range(steps), batches))."
)
_DERIVED = "{} that each epoch makes from the last, which cannot be stored. Make it from the original in each epoch."
_HOOK = "hook from an earlier iteration, which a resume would not register again. Register it before the loops."
_STUDY = "study of Optuna, whose sampler cannot be stored. Protect each trial in a folder of its own."

Found = Iterator[tuple[str, str]]


def find_lost_state(
    levels: Sequence[Level], state: ScriptState, variables: Variables, side_readers: SideReaders
) -> dict[str, str]:
    """By path, a description of each such thing.

    Args:
        levels: The loops that are running.
        state: The script's objects.
        variables: Its variables.
        side_readers: The iterators whose positions are saved.
    """
    return {
        **dict(_advanced_by_loops(levels, state, side_readers)),
        **dict(_carried_over(variables, side_readers)),
        **dict(_earlier_hooks(levels, state)),
    }


def _advanced_by_loops(levels: Sequence[Level], state: ScriptState, side_readers: SideReaders) -> Found:
    """What was made before a loop, and would begin anew at a resume into it."""
    for depth, level in enumerate(levels):
        if level.ending:
            continue
        named = {name for inner in levels[depth:] for loop in inner.loops.values() for name in loop.named}
        for node in state.groups[level.groups - 1].baseline.nodes:
            value = node.value
            if type(value).__name__ == "Study" and package_of(type(value)) == "optuna" and node.name in named:
                yield node.path, _STUDY
            if node.kind is not Kind.ITERATOR or _has_no_position_to_lose(value, levels, side_readers):
                continue
            is_attribute = node.path != node.name
            if node.name in named or (is_attribute and state.code.draws_from(node.name)):
                yield node.path, _RUNNING_ITERATOR


def _has_no_position_to_lose(iterator: Any, levels: Sequence[Level], side_readers: SideReaders) -> bool:
    if side_readers.holds_one(iterator) or any(iterator is level.data.iterable for level in levels):
        return True
    if not inspect.isgenerator(iterator):
        return False
    if iterator.gi_frame is None:  # It is used up.
        return True
    return any(type(value) is StandIn for value in inspect.getgeneratorlocals(iterator).values())


def _carried_over(variables: Variables, side_readers: SideReaders) -> Found:
    for variable in variables.carried_without_copy():
        if kind_of(variable.value) is not Kind.ITERATOR:
            yield variable.name, _DERIVED.format(type(variable.value).__name__)
        elif not side_readers.holds_one(variable.value):
            yield variable.name, _RUNNING_ITERATOR


def _earlier_hooks(levels: Sequence[Level], state: ScriptState) -> Found:
    registered_again_from = levels[-2].first_hook if len(levels) > 1 else next_hook()
    for group in state.groups:
        for name, model in group.found.models.items():
            if any(group.baseline.first_hook <= number < registered_again_from for number in scripts_hooks(model)):
                yield f"{name}.hooks", _HOOK

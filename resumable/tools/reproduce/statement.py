"""The result of a reproduction, in words."""

import datetime
import json
from collections.abc import Collection, Iterator, Mapping

import xxhash

from resumable.tools.inputs import Inputs
from resumable.tools.reproduce.comparison import Comparison
from resumable.tools.reproduce.stretch import Stretch

Changes = Mapping[str, list[str]]

_MOST_SHOWN = 6
_MOST_CHANGES = 12


def reproduced(name: str, stretch: Stretch, found: Comparison, inputs: Inputs, changes: Changes) -> Iterator[str]:
    """Yield the lines of a statement for a paper's appendix. It names no machine.

    Args:
        name: The run's.
        stretch: What was trained again.
        found: What was compared.
        inputs: Those of the reproduction.
        changes: What is not as it was, by heading.
    """
    origin = f"its checkpoint of step {stretch.first:,}" if stretch.first else "the beginning"
    yield f"Reproduced bit for bit: {_steps(stretch.first, stretch.last)} of {name}, from {origin}."
    yield f"  Trained again on {datetime.date.today()}."
    if found.tags:
        yield f"  Metrics: all {found.values_compared:,} values of {_listed(found.tags)} were identical."
    elif not found.tags_not_compared:
        yield "  Metrics: the run has logged none."
    if found.tags_not_compared:
        yield f"  Metrics that were not compared: {_listed(found.tags_not_compared)}."
    if found.checkpoints:
        steps = "steps" if len(found.checkpoints) > 1 else "step"
        at = ", ".join(f"{step:,}" for step in found.checkpoints)
        yield f"  State: all {found.tensors_compared:,} tensors and all counters were identical at {steps} {at}."
    if stretch.last not in found.checkpoints:
        yield f"  State at step {stretch.last:,}: not compared, as the run keeps no checkpoint of it."
    yield "  Files that the script writes, and its plain numbers and texts, were not compared."
    yield f"  Code: {_code(inputs)}."
    yield f"  Data: {_data(found, inputs, stretch.last - stretch.first)}."
    yield f"  Hardware: {_hardware(inputs)}."
    yield f"  Software: {_software(inputs)}."
    yield from _changes(changes, "These have changed since the run, with no effect on its bits:")


def not_reproduced(name: str, stretch: Stretch, found: Comparison, changes: Changes) -> Iterator[str]:
    """Yield the lines that say where a reproduction first differs, and what has changed.

    Args:
        name: The run's.
        stretch: What was to be trained again.
        found: What differs.
        changes: What is not as it was, by heading.
    """
    yield f"NOT REPRODUCED: {_steps(stretch.first, stretch.last)} of {name}."
    if found.parts_at:
        yield f"  The first step that differs is {found.parts_at:,}:"
        yield from _some(list(_value_lines(found)))
    elif found.state_differs_at:
        same_at = max([stretch.first, *found.checkpoints])
        reason = "Every metric is the same" if found.tags else "The script logs no metric that would show which"
        yield f"  The first difference is in {_steps(same_at, found.state_differs_at, 'one of ')}. {reason}."
    else:
        yield f"  The script ended its training at step {found.reached:,}, where the run went on."
    if found.state_differs_at:
        counts = f"{len(found.tensors) + len(found.variables):,} of {found.tensors_compared:,} tensors"
        yield f"  In the checkpoint of step {found.state_differs_at:,}, {counts} differ:"
        yield from _some([*_tensor_lines(found), *found.variables, *_state_lines(found)])
    elif found.parts_at and max(found.checkpoints, default=0) >= found.parts_at:
        yield (
            f"  The checkpoint of step {found.checkpoints[-1]:,} is the same. If these metrics are bound to differ, "
            "as timings are, leave them out with --ignore."
        )
    yield from _changes(changes, "These have changed since the run:")


def _value_lines(found: Comparison) -> Iterator[str]:
    for tag, (before, now) in found.values.items():
        yield f"{tag} was {before!r} and is {'no longer recorded' if now is None else f'now {now!r}'}"


def _tensor_lines(found: Comparison) -> Iterator[str]:
    for name, gap in found.tensors.items():
        yield f"{name}: {gap.differing:,} of {gap.elements:,} elements, by up to {gap.largest:.2g}"


def _state_lines(found: Comparison) -> Iterator[str]:
    for name, (before, now) in found.state.items():
        yield f"{name} was {before!r:.60} and is now {now!r:.60}"


def _changes(changes: Changes, title: str) -> Iterator[str]:
    yield title if changes else "No change was found in the code, the settings, the data, the versions or the hardware."
    for heading, sentences in changes.items():
        for sentence in sentences[:_MOST_CHANGES]:
            yield f"  {heading}: {sentence}."
        if len(sentences) > _MOST_CHANGES:
            yield f"  {heading}: and {len(sentences) - _MOST_CHANGES:,} more."


def _code(inputs: Inputs) -> str:
    digest = xxhash.xxh3_64_hexdigest(json.dumps(inputs.source_hashes, sort_keys=True).encode())
    files = f"{_counted(len(inputs.source_hashes), 'source file')} with the hash {digest}"
    return f"git commit {inputs.commit}, and {files}" if inputs.commit else files


def _data(found: Comparison, inputs: Inputs, steps: int) -> str:
    size = inputs.settings.get("data.samples")
    text = _counted(found.samples, "sample")
    if isinstance(size, int):
        text += f" drawn from {size:,}"
    text += f", under the seed {inputs.settings.get('seed')}. "
    if found.steps_with_same_data == steps:
        return text + "Every step's batches had the run's checksum"
    if found.other_data:
        return text + "Some batches had other checksums, in parts that training does not depend on"
    if found.steps_with_same_data:
        return text + f"The batches of {_counted(found.steps_with_same_data, 'step')} had the run's checksum"
    return text + "There are no checksums of the batches to compare"


def _hardware(inputs: Inputs) -> str:
    environment = inputs.environment
    ranks = _counted(environment["ranks"], "rank")
    threads = _counted(environment["threads"], "thread")
    return f"{ranks} on {environment['device']} ({environment['cpu']}, {threads} for each rank)"


def _software(inputs: Inputs) -> str:
    names = {"python": "Python", "torch": "torch", "cuda": "CUDA", "numpy": "NumPy", "resumable": "resumable"}
    return ", ".join(f"{name} {inputs.environment[key]}" for key, name in names.items() if key in inputs.environment)


def _steps(after: int, last: int, of_several: str = "") -> str:
    return f"step {last:,}" if last == after + 1 else f"{of_several}steps {after + 1:,} to {last:,}"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_MOST_SHOWN])
    return shown if len(names) <= _MOST_SHOWN else f"{shown} and {len(names) - _MOST_SHOWN:,} more"


def _some(lines: list[str]) -> Iterator[str]:
    for line in lines[:_MOST_SHOWN]:
        yield f"    {line}"
    if len(lines) > _MOST_SHOWN:
        yield f"    and {len(lines) - _MOST_SHOWN:,} more"

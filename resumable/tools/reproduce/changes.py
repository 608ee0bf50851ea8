"""What is not as it was when the original was trained: files, versions, hardware, settings and data."""

import os
from collections.abc import Sequence
from typing import Any

from resumable.lifecycle.reproduction_plan import Scratch
from resumable.tools.inputs import Inputs

# The entries of the environment that say where a run was trained. All others are versions or ways of computing.
_MACHINE = ("host", "nodes")
_HARDWARE = ("cpu", "device", "other_devices", "shares_devices", "ranks", "ranks_per_node", "threads", "system")
_SAMPLES_SHOWN = 16


def changed_code(originals: Sequence[Inputs], present: Inputs, scratch: Scratch, is_public: bool) -> list[str]:
    """Name each source file that has been edited.

    Args:
        originals: Of the original's starts that took the steps.
        present: Of the reproduction.
        scratch: Has the files' paths.
        is_public: Whether it is for a paper, in which no folder of this machine belongs.
    """
    paths = {name: path for report in scratch.reports("files") for name, path in report.items()}
    sentences = []
    for original in originals:
        for name, (before, now) in original.unequal_code(present).items():
            if name == "commit":
                sentences.append(f"the git commit was {before or 'none'} and is now {now or 'none'}")
            else:
                sentences.append(f"{_short(paths.get(name, name), is_public)} has been edited")
    return list(dict.fromkeys(sentences))


def changed_environment(originals: Sequence[Inputs], present: Inputs, is_public: bool) -> dict[str, list[str]]:
    """Describe the other "Versions" and "Hardware".

    Args:
        originals: Of the original's starts that took the steps.
        present: Of the reproduction.
        is_public: Whether it is for a paper, in which no name of a host belongs.
    """
    sentences: dict[str, list[str]] = {"Versions": [], "Hardware": []}
    for original in originals:
        for name, (before, now) in original.unequal_environment(present).items():
            if before is None or now is None:  # Another release, or another kind of device, has other entries.
                continue
            sentence = f"{name} was {before} and is now {now}"
            if name in _MACHINE and (is_public or name != "host"):
                sentence = "it is another machine" if name == "host" else "the devices are other ones"
            section = sentences["Hardware" if name in (*_MACHINE, *_HARDWARE) else "Versions"]
            if sentence not in section:
                section.append(sentence)
    return sentences


def changed_settings(scratch: Scratch, is_public: bool) -> dict[str, list[str]]:
    """Describe, under "Settings" and "Data", what the script has found at its resume.

    Args:
        scratch: Has the script's reports.
        is_public: Whether it is for a paper, in which no path belongs.
    """
    sentences: dict[str, list[str]] = {"Settings": [], "Data": []}
    reported = {key: text for report in scratch.reports("changes") for key, text in report.items()}
    for key, text in reported.items():
        if str(scratch.folder) in text:  # It only follows from `{out}`.
            continue
        sentence = f"{key} has another value" if is_public and os.sep in text else text.partition(". ")[0]
        sentences["Data" if key.partition(".")[0] == "data" else "Settings"].append(sentence)
    return sentences


def changed_sample(step: int, before: str, now: str, scratch: Scratch) -> str:
    """Name the sample that has changed, or else those among which the changed ones are.

    Args:
        step: The first whose data differs.
        before: Its checksum in the original.
        now: Its checksum in the reproduction.
        scratch: Has what each rank's batches held.
    """
    from resumable.data.checksum import Place, changed_place  # It imports torch.

    reports = [report for report in scratch.reports("samples") if report["step"] == step]
    names: dict[Place, str] = {}
    indices: list[Any] = []
    for report in reports:
        for number, (slot, size) in enumerate(report["sizes"].items(), 1):
            known = report["indices"].get(slot)
            indices += known or []
            batch = f"batch {number}" if len(report["sizes"]) > 1 else "the batch"
            batch += f" of rank {report['rank']}" if len(reports) > 1 else ""
            for row in range(size):
                names[Place(int(slot), row)] = f"sample {known[row]}" if known else f"row {row} of {batch}"
    if place := changed_place(before, now, names):
        return f"{names[place]} has changed, which step {step:,} trains on"
    sentence = f"the batches of step {step:,} are not what they were"
    if not indices:
        return sentence
    more = f" and {len(indices) - _SAMPLES_SHOWN:,} more" if len(indices) > _SAMPLES_SHOWN else ""
    return f"{sentence}. They have the samples {', '.join(map(str, indices[:_SAMPLES_SHOWN]))}{more}"


def _short(path: str, is_public: bool) -> str:
    path = path.removeprefix(os.getcwd() + os.sep)
    return os.path.basename(path) if is_public and os.path.isabs(path) else path

"""Comparing the tensors that two checkpoints hold in plain variables and attributes, such as a moving average.

A run finds these by itself, and `diff` leaves them out. Their names and their order are the script's, which a
refactoring may change, so they are matched by their contents.
"""

from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from resumable.storage.bundle import encoded_tree
from resumable.storage.bundle.encoded_tree import Place
from resumable.storage.bundle.raw_reader import RawBundle, batches, split


class _Tensor(NamedTuple):
    name: str
    form: str  # Its dtype and shape.
    digest: bytes


def compare_variables(originals: Path, reproduced: Path) -> tuple[list[str], int]:
    """Find the original's tensors that now have other bits.

    One that has no counterpart of its dtype and shape is passed over, as its variable has been removed.

    Args:
        originals: The folder of the original's checkpoint.
        reproduced: That of the reproduction's.

    Returns:
        Their names, and how many others have the same bits.
    """
    before = _tensors_in(originals)
    now = _tensors_in(reproduced)
    contents_before = {(each.form, each.digest) for each in before}
    contents_now = {(each.form, each.digest) for each in now}
    forms_with_new_contents = {form for form, _ in contents_now - contents_before}
    gone = [each for each in before if (each.form, each.digest) not in contents_now]
    names = [each.name for each in gone if each.form in forms_with_new_contents]
    return list(dict.fromkeys(names)), len(before) - len(gone)


def has_learnt_state(folder: Path) -> bool:
    """Whether the checkpoint in a `folder` has an optimizer, or a tensor that the loop writes to in place."""
    bundle = RawBundle(folder)
    return bool(bundle.keys("run", "schedules")) or any("changes" in place for place in _nodes_in(bundle))


def _nodes_in(bundle: RawBundle) -> dict[Place, Any]:
    leaves = encoded_tree.leaves(list(bundle.entries("found.script", "found.state")))
    return {place: leaf for place, leaf in leaves if encoded_tree.is_tensor_node(leaf)}


def _tensors_in(folder: Path) -> list[_Tensor]:
    bundle = RawBundle(folder)
    tensors = []
    for batch in batches(_nodes_in(bundle)):
        for place, tensor in zip(batch, split(bundle.read_joined(batch), batch.values()), strict=True):
            form = f"{tensor.dtype}{list(tensor.shape)}"
            tensors.append(_Tensor(_name(place, form), form, xxhash.xxh3_128_digest(tensor.data.data)))
    return tensors


def _name(place: Place, form: str) -> str:
    """What was written in place is stored under its path, and a new tensor only under a number."""
    if "changes" in place[:-1]:
        return f"variable {place[place.index('changes') + 1]}"
    return f"variable of {form}"

"""Bundles: nested state as safetensors and JSON, checksummed, and committed at once by a manifest.

The functions import their work on use, so that reading a run's status does not wait for torch.
"""

from os import PathLike
from typing import Any

from resumable import garbage_collection
from resumable.storage.files import locate


@garbage_collection.paused()
def save(path: str | PathLike[str], state: Any) -> None:
    """Store tensors and plain values in the folder `path`, durably. A bundle there stays whole until replaced."""
    from resumable.storage.bundle.manifest import refuse_foreign_manifest
    from resumable.storage.bundle.writer import Part, commit, free_generation

    folder = locate(path)
    refuse_foreign_manifest(folder)
    part = Part(state, generation=free_generation(folder))
    commit(folder, part.write(folder), info={}, generation=part.generation)


@garbage_collection.paused()
def load(path: str | PathLike[str], into: Any = None) -> Any:
    """The stored state, on the CPU. Tensors found at the same place in `into` are filled and returned instead.

    Checksums and shapes are checked before anything in `into` is touched.
    """
    from resumable.storage.bundle.reader import Bundle

    return Bundle(locate(path)).load(into=into)


def digest(state: Any) -> str:
    """A hash of every bit of a state, to compare two of them."""
    from resumable.storage.bundle.state_tree import digest

    return digest(state)

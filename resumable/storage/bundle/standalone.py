"""Saving and loading a bundle without a run. Users reach these functions as `rs.bundle`.

The functions import their work on use, so that reading a run's status does not wait for torch.
"""

from os import PathLike
from typing import Any

from resumable import garbage_collection
from resumable.storage.files import locate


@garbage_collection.paused()
def save(path: str | PathLike[str], state: Any) -> None:
    """Store nested state as safetensors and JSON, in place of `torch.save`. Nothing is pickled.

    The files are on the disk when it returns. A bundle that is there already stays whole until this one is complete.

    Args:
        path: A folder or an object store's URL. It is made if need be, and other files in it stay.
        state: Tensors, NumPy arrays, numbers, strings, bytes and paths, nested in dicts, lists, tuples and
            sets.

    Raises:
        UnstorableState: Something in the state could only be pickled. The message says where it is.
        ResumableError: The folder has another program's manifest.json.

    Example:
        >>> rs.bundle.save("saved", {"weight": torch.ones(2), "step": 7})
        >>> rs.bundle.load("saved")
        {'weight': tensor([1., 1.]), 'step': 7}
    """
    from resumable.storage.bundle.manifest import refuse_foreign_manifest
    from resumable.storage.bundle.writer import Part, commit, free_generation

    folder = locate(path)
    refuse_foreign_manifest(folder)
    part = Part(state, generation=free_generation(folder))
    commit(folder, part.write(folder), info={}, generation=part.generation)


@garbage_collection.paused()
def load(path: str | PathLike[str], into: Any = None) -> Any:
    """Read the state in a bundle, in place of `torch.load`.

    Checksums and shapes are checked before anything in `into` is touched.

    Args:
        path: The folder or URL that `save` was given, or that of one of a run's checkpoints.
        into: State of the same structure, such as a `state_dict()`. Its tensors are filled where they are, on
            any device, so that no second copy is needed.

    Returns:
        The state with the types that it was saved with. Tensors are those of `into`, or else new ones on the
        CPU.

    Raises:
        DamagedBundle: A file is missing or corrupt.
        ResumableError: The bundle has nothing of the shape and dtype of some tensor in `into`.

    Example:
        >>> trained = nn.Linear(2, 2)
        >>> rs.bundle.save("weights", trained.state_dict())
        >>> model = nn.Linear(2, 2)
        >>> state = rs.bundle.load("weights", into=model.state_dict())
        >>> torch.equal(model.weight, trained.weight)
        True
    """
    from resumable.storage.bundle.reader import Bundle

    return Bundle(locate(path)).load(into=into)


def digest(state: Any) -> str:
    """Hash every bit of a state, to see whether two states are the same.

    Args:
        state: Anything that `save` takes. Types and the order of keys count, and devices do not.

    Returns:
        32 hexadecimal digits.

    Example:
        >>> rs.bundle.digest({"w": torch.zeros(2)}) == rs.bundle.digest({"w": torch.zeros(2)})
        True
        >>> rs.bundle.digest({"w": torch.zeros(2)}) == rs.bundle.digest({"w": -torch.zeros(2)})
        False
    """
    from resumable.storage.bundle.state_tree import digest

    return digest(state)

"""The places that initial weights come from: a run, a file, or a folder of `save_pretrained`."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from resumable.errors import DamagedBundle, ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.run_view import read
from resumable.storage.bundle.manifest import Manifest
from resumable.storage.bundle.state_tree import digest
from resumable.storage.files import is_remote, list_names, locate
from resumable.training.torch_file import Ignored, load_torch_file

# Where checkpoints usually keep the state dict, in order of preference.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network", "weights")
# A folder's weights, in the order in which transformers looks for them, and then peft's.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_ENTRIES_SHOWN = 20


class LazyTensor(NamedTuple):
    """A tensor that is read when it is needed.

    Args:
        shape: Its shape, which is known without reading it.
        load: A function that reads it.
    """

    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        """Wrap a tensor that is in memory, or mapped into it, already."""
        return cls(tuple(tensor.shape), tensor.detach)


@dataclass
class WeightSource:
    """The weights that were found in a run, a file or a folder.

    Args:
        tensors: The tensors, under the source's names.
        not_taken: The names of what else is there, such as an optimizer's state.
        is_model_folder: Whether it is a whole model's folder from `save_pretrained`.
        is_adapter_folder: Whether it is a peft adapter's folder.
        run_stamp: If it is a run, what the function `run_stamp` gave when it was opened.
    """

    tensors: dict[str, LazyTensor]
    not_taken: list[str] = field(default_factory=list)
    is_model_folder: bool = False
    is_adapter_folder: bool = False
    run_stamp: str | None = None


def open_source(source: str | os.PathLike[str], which: int | str, key: str | None) -> WeightSource:
    """Find a source's tensors.

    Args:
        source: A run's folder or URL, a safetensors file, a file of `torch.save`, or a folder of `save_pretrained`.
        which: Of a run, the checkpoint: "last", "best", a step or a name.
        key: The entry of a file that holds the state dict, or a run's model. None finds it.

    Raises:
        ResumableError: The source is missing, holds no weights that can be read, or holds several models.
    """
    path = locate(source)
    if _is_run(path):
        stamp = run_stamp(source, which)  # First, so that it is never of a later checkpoint than the weights.
        weights = read(source).lazy_weights(which, key)
        tensors = {name: LazyTensor(shape, load) for name, (shape, load) in weights.items()}
        return WeightSource(tensors, run_stamp=stamp)
    return _open_folder(path) if path.is_dir() else _open_file(path, key)


def run_stamp(source: str | os.PathLike[str], which: int | str) -> str | None:
    """A hash of the checksums in a run's checkpoint, which takes no reading of weights.

    Args:
        source: Any source.
        which: The checkpoint: "last", "best", a step or a name.

    Returns:
        The hash, or None if the source is no run or has no checkpoint that can be read.
    """
    path = locate(source)
    if not _is_run(path):
        return None
    checkpoints = Checkpoints(path)
    if which == "last":
        candidates = checkpoints.readable()
    else:
        best_step = read(source).progress.best_step
        candidates = [checkpoints.find(which, best_step)]
    if not candidates:
        return None
    try:
        files = Manifest.read(checkpoints.path(candidates[0])).files
    except DamagedBundle:
        return None
    return digest(sorted(record["xxh3"] for record in files.values()))


def _is_run(path: Path) -> bool:
    if is_remote(path):
        return True  # Only runs are read from a remote store.
    names = list_names(path)
    return "bundles" in names or "ledger" in names


def _open_folder(folder: Path) -> WeightSource:
    present = sorted(list_names(folder))
    candidates = [name for name in (*_MODEL_FILES, *_ADAPTER_FILES) if name in present]
    if not candidates:
        checkpoints = [name for name in present if name.startswith("checkpoint-")]  # As the Trainer names them.
        fix = f"one of its checkpoints: {', '.join(checkpoints)}" if checkpoints else "the file with the weights"
        raise ResumableError(
            f"{folder} holds neither a run nor what save_pretrained writes. Name {fix}.", kind="init_unknown_folder"
        )

    chosen = candidates[0]
    files = _shard_names(folder / chosen) if chosen.endswith(".index.json") else [chosen]
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        tensors |= _open_file(folder / file, key=None).tensors
    not_taken = [name for name in present if name != chosen and name not in files]
    return WeightSource(
        tensors, not_taken, is_model_folder=chosen in _MODEL_FILES, is_adapter_folder=chosen in _ADAPTER_FILES
    )


def _shard_names(index: Path) -> list[str]:
    try:
        file_by_tensor = json.loads(index.read_bytes())["weight_map"]
        files = sorted(set(file_by_tensor.values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ResumableError(
            f"{index} cannot be read as an index of shards: {error!r}. Copy or save the model's folder again.",
            kind="init_bad_index",
        ) from error
    present = list_names(index.parent)
    for file in files:
        if file not in present:
            raise ResumableError(
                f"{index} names the shard {file!r}, which is not in its folder. Copy or save the whole folder again.",
                kind="init_missing_shard",
            )
    return files


def _open_file(path: Path, key: str | None) -> WeightSource:
    if not path.exists():
        raise ResumableError(
            f"There is no file or folder {path} to take initial weights from. Check the path in init=.",
            kind="init_missing",
        )
    try:
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        content = load_torch_file(path)
    except Exception as error:
        raise ResumableError(
            f"{path} cannot be read as weights alone. Pass a safetensors file, or one written by "
            f"torch.save(model.state_dict(), path). The cause: {error}",
            kind="init_unreadable",
        ) from error
    if not isinstance(content, Mapping):
        found = "a pickled object, such as a whole model" if isinstance(content, Ignored) else type(content).__name__
        raise ResumableError(
            f"{path} holds {found}, and not a state dict. Save model.state_dict() instead.", kind="init_not_state_dict"
        )
    return _find_state_dict(path, content, key)


def _open_safetensors(path: Path) -> WeightSource:
    file: Any = safetensors.safe_open(path, "pt")
    names = file.keys()
    tensors = {}
    for name in names:
        shape = tuple(file.get_slice(name).get_shape())
        tensors[name] = LazyTensor(shape, partial(file.get_tensor, name))
    return WeightSource(tensors)


def _find_state_dict(path: Path, content: Mapping[Any, Any], key: str | None) -> WeightSource:
    """Go down to the state dict, through as many wrappers like `{"model": ..., "epoch": 3}` as there are."""
    if key is not None and not isinstance(content.get(key), Mapping):
        raise ResumableError(
            f"{path} has no state dict under key={key!r}. Its entries: {list(content)[:_ENTRIES_SHOWN]}. "
            "Name one of those, or leave key= out.",
            kind="init_no_such_key",
        )

    not_taken: list[str] = []
    visited = {id(content)}  # A pickled dict can hold itself.
    inner_key = _inner_key(path, content) if key is None else key
    while inner_key is not None and id(content[inner_key]) not in visited:
        not_taken += [str(name) for name in content if name != inner_key]
        content = content[inner_key]
        visited.add(id(content))
        inner_key = _inner_key(path, content)

    tensors = _tensors_in(content)
    if not tensors:
        raise ResumableError(
            f"{path} cannot be read as weights alone: there is no tensor in {list(content)[:_ENTRIES_SHOWN]}. "
            "Pass a file written by torch.save(model.state_dict(), path).",
            kind="init_unreadable",
        )
    not_taken += [str(name) for name in content if name not in tensors]
    return WeightSource({name: LazyTensor.of(tensor) for name, tensor in tensors.items()}, not_taken)


def _inner_key(path: Path, content: Mapping[Any, Any]) -> Any:
    """The key under which the state dict is, or None if this is the state dict."""
    inner = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    for key in _USUAL_KEYS:
        if inner.get(key):
            return key

    # A checkpoint may have a tensor or two of its own, such as the last loss; and a module's extra state is no wrapper.
    fewest_tensors = max(1, len(_tensors_in(content)))
    candidates = []
    for key, value in inner.items():
        if len(_tensors_in(value)) >= fewest_tensors and "_extra_state" not in str(key):
            candidates.append(key)
    if len(candidates) > 1:
        raise ResumableError(
            f"{path} holds several state dicts: {candidates}. Choose one: rs.Weights(..., key={candidates[0]!r}).",
            kind="init_ambiguous",
        )
    return candidates[0] if candidates else None


def _tensors_in(content: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, torch.Tensor)}

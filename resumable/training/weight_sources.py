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


class Stored(NamedTuple):
    """A tensor that is read when it is needed."""

    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Stored":
        return cls(tuple(tensor.shape), tensor.detach)


@dataclass
class Source:
    """The weights in a source, and the names of what else is there, such as an optimizer's state."""

    tensors: dict[str, Stored]
    not_taken: list[str] = field(default_factory=list)
    is_model_folder: bool = False
    is_adapter_folder: bool = False
    run_stamp: str | None = None


def open_source(source: str | os.PathLike[str], which: int | str, key: str | None) -> Source:
    """Find a source's tensors.

    Args:
        source: A run's folder or URL, a safetensors file, a file of `torch.save`, or a folder of `save_pretrained`.
        which: Of a run, the bundle.
        key: The entry of a file that holds the state dict, or a run's model. None finds it.
    """
    path = locate(source)
    if _is_run(path):
        stamp = run_stamp(source, which)  # First, so that it is never of a later bundle than the weights.
        weights = read(source).lazy_weights(which, key)
        return Source({name: Stored(*item) for name, item in weights.items()}, run_stamp=stamp)
    return _open_folder(path) if path.is_dir() else _open_file(path, key)


def run_stamp(source: str | os.PathLike[str], which: int | str) -> str | None:
    """A hash of the checksums in a run's bundle, which takes no reading of weights. None if there is no such bundle.

    Args:
        source: Any source.
        which: The bundle.
    """
    path = locate(source)
    if not _is_run(path):
        return None
    catalogue = Checkpoints(path)
    entries = catalogue.readable() if which == "last" else [catalogue.find(which, read(source).progress.best_step)]
    if not entries:
        return None
    try:
        files = Manifest.read(catalogue.path(entries[0])).files
    except DamagedBundle:
        return None
    return digest(sorted(record["xxh3"] for record in files.values()))


def _is_run(path: Path) -> bool:
    return is_remote(path) or not {"bundles", "ledger"}.isdisjoint(list_names(path))


def _open_folder(folder: Path) -> Source:
    present = sorted(list_names(folder))
    chosen = next((name for name in (*_MODEL_FILES, *_ADAPTER_FILES) if name in present), None)
    if chosen is None:
        checkpoints = [name for name in present if name.startswith("checkpoint-")]
        fix = f"one of its checkpoints: {', '.join(checkpoints)}" if checkpoints else "the file with the weights"
        raise ResumableError(
            f"{folder} holds neither a run nor what save_pretrained writes. Name {fix}.", kind="init_unknown_folder"
        )
    files = _shards(folder / chosen) if chosen.endswith(".index.json") else [chosen]
    tensors = {name: item for file in files for name, item in _open_file(folder / file, None).tensors.items()}
    not_taken = [name for name in present if name != chosen and name not in files]
    return Source(
        tensors, not_taken, is_model_folder=chosen in _MODEL_FILES, is_adapter_folder=chosen in _ADAPTER_FILES
    )


def _shards(index: Path) -> list[str]:
    try:
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ResumableError(
            f"{index} cannot be read as an index of shards: {error!r}", kind="init_bad_index"
        ) from error
    if missing := [file for file in files if file not in list_names(index.parent)]:
        raise ResumableError(
            f"{index} names the shard {missing[0]!r}, which is not in its folder.", kind="init_missing_shard"
        )
    return files


def _open_file(path: Path, key: str | None) -> Source:
    if not path.exists():
        raise ResumableError(f"There is no file or folder {path} to take initial weights from.", kind="init_missing")
    try:
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        content = load_torch_file(path)
    except Exception as error:
        raise ResumableError(f"{path} cannot be read as weights alone: {error}", kind="init_unreadable") from error
    if not isinstance(content, Mapping):
        found = "a pickled object, such as a whole model" if isinstance(content, Ignored) else type(content).__name__
        raise ResumableError(
            f"{path} holds {found}, and not a state dict. Save model.state_dict() instead.", kind="init_not_state_dict"
        )
    return _unwrap(path, content, key)


def _open_safetensors(path: Path) -> Source:
    file: Any = safetensors.safe_open(path, "pt")
    keys = file.keys()
    return Source({key: Stored(tuple(file.get_slice(key).get_shape()), partial(file.get_tensor, key)) for key in keys})


def _unwrap(path: Path, content: Mapping[Any, Any], key: str | None) -> Source:
    """Go down to the state dict, through as many wrappers as there are."""
    if key is not None and not isinstance(content.get(key), Mapping):
        raise ResumableError(
            f"{path} has no state dict under key={key!r}. Its entries: {list(content)[:20]}.", kind="init_no_such_key"
        )
    not_taken: list[str] = []
    passed = {id(content)}  # A pickled dict can hold itself.
    wrapper = _wrapper_key(path, content) if key is None else key
    while wrapper is not None and id(content[wrapper]) not in passed:
        not_taken += [str(name) for name in content if name != wrapper]
        content = content[wrapper]
        passed.add(id(content))
        wrapper = _wrapper_key(path, content)
    tensors = _tensors_in(content)
    if not tensors:
        raise ResumableError(
            f"{path} cannot be read as weights alone: there is no tensor in {list(content)[:20]}.",
            kind="init_unreadable",
        )
    not_taken += [str(name) for name in content if name not in tensors]
    return Source({name: Stored.of(tensor) for name, tensor in tensors.items()}, not_taken)


def _wrapper_key(path: Path, content: Mapping[Any, Any]) -> Any:
    """The key under which the state dict is, or None if this is the state dict."""
    inner = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    if usual := next((key for key in _USUAL_KEYS if inner.get(key)), None):
        return usual
    # A checkpoint may have a tensor or two of its own, such as the last loss; and a module's extra state is no wrapper.
    least = max(1, len(_tensors_in(content)))
    candidates = [key for key in inner if len(_tensors_in(inner[key])) >= least and "_extra_state" not in str(key)]
    if len(candidates) > 1:
        raise ResumableError(
            f"{path} holds several state dicts: {candidates}. Choose one: rs.Weights(..., key={candidates[0]!r}).",
            kind="init_ambiguous",
        )
    return candidates[0] if candidates else None


def _tensors_in(content: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    return {key: item for key, item in content.items() if isinstance(key, str) and isinstance(item, torch.Tensor)}

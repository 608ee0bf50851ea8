"""Nested state to JSON and back, with its types intact and nothing pickled.

What JSON lacks becomes an object whose "$" names its kind. Tensors are handed to the caller, who stores them.
"""

import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from resumable.errors import UnstorableState
from resumable.storage.bundle.pieces import Shard, joined
from resumable.storage.bundle.tensor_file import can_hold, chunks

Place = tuple[Any, ...]

_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "Size": torch.Size, "set": set, "frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Kinds that are stored as one string: (type, to text, from text).
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (PurePath, str, Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda dtype: str(dtype).removeprefix("torch."), DTYPES.__getitem__),
}
_NUMPY_KINDS = "biufcSUMm"  # All but objects and records.
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Frozen:
    """A tensor or a `Shard` that will probably be the same in the next bundle, which can then name the same file."""

    value: torch.Tensor | Shard


def describe(place: Place) -> str:
    return "state" + "".join(f"[{key!r}]" for key in place)


def encode(value: Any, store: Callable[[Place, torch.Tensor], Any], place: Place = ()) -> Any:
    """`store` takes each tensor, and returns a JSON object that says where. A frozen one's place ends in `Frozen`."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if len(place) > _MAX_DEPTH:
        raise UnstorableState(f"{describe(place[:4])}... contains itself, or is nested over {_MAX_DEPTH} deep.")

    def child(key: Any, item: Any) -> Any:
        return encode(item, store, (*place, key))

    if kind is Frozen:
        return _encode_tensor(value.value, store, (*place, Frozen))
    if kind in (torch.Tensor, torch.nn.Parameter, Shard):
        return _encode_tensor(value, store, place)
    if kind is list:
        return [child(index, item) for index, item in enumerate(value)]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: child(key, item) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        return {"$": kind.__name__, "items": [[child("a key", key), child(key, item)] for key, item in value.items()]}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"$": "defaultdict", "factory": value.default_factory.__name__, "items": encode({**value}, store, place)}
    if kind is deque:
        return {"$": "deque", "maxlen": value.maxlen, "items": encode(list(value), store, place)}
    if kind in _COLLECTIONS.values():
        items = sorted(value, key=repr) if kind in (set, frozenset) else list(value)
        return {"$": kind.__name__, "items": encode(items, store, place)}
    if isinstance(value, np.generic) and value.dtype.kind in _NUMPY_KINDS:
        array = np.array(value)
        return {"$": "npscalar", "dtype": array.dtype.str, "hex": array.tobytes().hex()}
    if kind is np.ndarray and value.dtype.kind in _NUMPY_KINDS:
        data = torch.from_numpy(np.ascontiguousarray(value).reshape(-1).view(np.uint8).copy())
        node = {"dtype": value.dtype.str, "shape": list(value.shape), "bytes": _encode_tensor(data, store, place)}
        return {"$": "ndarray", **node}
    for name, (text_kind, to_text, _) in _TEXTS.items():
        if isinstance(value, text_kind):
            return {"$": name, "text": to_text(value)}
    raise UnstorableState(
        f"{describe(place)} is a {kind.__qualname__}, which cannot be stored without pickling. "
        "Keep state as tensors, arrays, numbers, strings, lists and dicts."
    )


def _encode_tensor(value: torch.Tensor | Shard, store: Callable[[Place, torch.Tensor], Any], place: Place) -> Any:
    tensor = value.tensor if isinstance(value, Shard) else value
    if tensor.is_sparse:
        parts = {"indices": tensor._indices(), "values": tensor._values(), "size": list(tensor.shape)}
        return {"$": "sparse", "parts": encode({**parts, "is_coalesced": tensor.is_coalesced()}, store, place)}
    if tensor.dtype == torch.complex128:
        return {"$": "complex128", "pairs": _encode_tensor(torch.view_as_real(tensor.resolve_conj()), store, place)}
    if not can_hold(tensor):
        raise UnstorableState(
            f"{describe(place)} is a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}, "
            "which safetensors cannot hold. Keep it as a dense tensor of a standard type."
        )
    is_shard = isinstance(value, Shard)
    start, count = value.start if isinstance(value, Shard) else 0, tensor.numel()
    # An empty tensor that is whole is stored too, for those who read the files with the safetensors library.
    stored = store(place, tensor) if count or not is_shard else {}
    pieces = [{**stored, "start": start, "count": count}] if count else []
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"$": "tensor", "dtype": dtype, "shape": list(value.shape), "pieces": pieces}


def children(node: Any) -> dict[Any, Any]:
    """The entries of an encoded mapping whose keys are plain, still encoded."""
    return dict(node["items"]) if "$" in node else node


def decode(node: Any, fetch: Callable[[Place, Any, Any], torch.Tensor], into: Any = None, place: Place = ()) -> Any:
    """`fetch` takes a tensor's place, its node and what `into` holds there, and returns the tensor.

    That may be filled only later, so whatever is built from it here must share its memory.
    """
    if not isinstance(node, list | dict):
        return node

    def child(key: Any, item: Any) -> Any:
        if isinstance(into, dict):
            target = into.get(key)
        else:
            target = into[key] if isinstance(into, list | tuple | deque) and key in range(len(into)) else None
        return decode(item, fetch, target, (*place, key))

    if isinstance(node, list):
        return [child(index, item) for index, item in enumerate(node)]
    kind = node.get("$")
    if kind is None:
        return {key: child(key, item) for key, item in node.items()}
    if kind == "tensor":
        return fetch(place, node, into)
    if kind in _MAPPINGS:
        pairs = ((decode(key, fetch), item) for key, item in node["items"])
        return _MAPPINGS[kind]({key: child(key, item) for key, item in pairs})
    if kind in _TEXTS:
        return _TEXTS[kind][2](node["text"])
    if kind in ("npscalar", "ndarray") and np.dtype(node["dtype"]).kind not in _NUMPY_KINDS:
        raise ValueError(f"{describe(place)} would be read as pointers")
    if kind == "npscalar":
        return np.frombuffer(bytes.fromhex(node["hex"]), node["dtype"])[0]
    if kind == "ndarray":
        return np.ndarray(node["shape"], node["dtype"], buffer=decode(node["bytes"], fetch).numpy())
    if kind == "sparse":
        return torch.sparse_coo_tensor(**decode(node["parts"], fetch), check_invariants=False)
    if kind == "complex128":
        pairs_into = torch.view_as_real(into) if getattr(into, "dtype", None) == torch.complex128 else None
        return torch.view_as_complex(decode(node["pairs"], fetch, pairs_into, place))
    items = decode(node["items"], fetch, into, place)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[node["factory"]], items)
    return deque(items, node["maxlen"]) if kind == "deque" else _COLLECTIONS[kind](items)


def leaves(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The nodes of tensors, and the plain values, each with its place."""
    kind = node.get("$") if isinstance(node, dict) else None
    if kind == "tensor" or type(node) not in (dict, list):
        yield place, node
    elif kind in _MAPPINGS:
        for key, item in node["items"]:
            yield from leaves(item, (*place, key if isinstance(key, str) else json.dumps(key)))
    else:
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(item, place if kind and key == "items" else (*place, key))


def merge(trees: list[Any]) -> Any:
    """One tree with the entries and ranges of each rank's. Where several hold a plain value, the first stands."""
    first = trees[0]
    if len(trees) == 1 or not isinstance(first, dict):
        return first
    if first.get("$") == "tensor":
        return {**first, "pieces": joined([piece for tree in trees for piece in tree["pieces"]])}
    if "$" in first:
        return first
    by_key = defaultdict(list)
    for tree in trees:
        for key, item in tree.items():
            by_key[key].append(item)
    return {key: merge(items) for key, items in by_key.items()}


def rename_files(node: Any, names: dict[str, str]) -> None:
    if isinstance(node, dict) and node.get("$") == "tensor":
        for piece in node["pieces"]:
            piece["file"] = names.get(piece["file"], piece["file"])
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            rename_files(child, names)


def digest(state: Any) -> str:
    checksum = xxhash.xxh3_128()

    def absorb(place: Place, tensor: torch.Tensor) -> Any:
        for chunk in chunks(tensor):
            checksum.update(chunk)
        return {}

    checksum.update(json.dumps(encode(state, absorb)).encode())
    return checksum.hexdigest()

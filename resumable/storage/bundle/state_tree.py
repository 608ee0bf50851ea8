"""Nested state to JSON and back, with its types intact and nothing pickled.

What JSON lacks becomes an object whose "$" names its kind. Tensors are handed to the caller, who stores them.
"""

import json
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from resumable.errors import UnstorableState
from resumable.storage.bundle.encoded_tree import MAPPINGS, describe
from resumable.storage.bundle.encoded_tree import Place as Place  # Those who encode state take it from here.
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.tensor_file import can_hold, tensor_bytes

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
    """Marks a tensor that will probably be the same in the next bundle, which can then name the same file.

    Args:
        value: The tensor, or this rank's part of it.
    """

    value: torch.Tensor | Shard


def encode(value: Any, store: Callable[[Place, torch.Tensor], Any], place: Place = ()) -> Any:
    """Turn nested state into a tree of JSON values.

    Args:
        value: The state.
        store: Takes each tensor with its place, and returns a JSON object that says where it is stored. The
            place of a frozen tensor ends in `Frozen`.
        place: Where `value` is in the whole state.

    Raises:
        UnstorableState: Something in it could only be pickled.
    """
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if len(place) > _MAX_DEPTH:
        raise UnstorableState(
            f"{describe(place[:4])}... contains itself, or is nested over {_MAX_DEPTH} deep. "
            "Keep state as a tree, with an index or a name in place of a reference to a parent."
        )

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
    if kind in MAPPINGS.values():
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
    start = value.start if isinstance(value, Shard) else 0
    count = tensor.numel()
    # An empty tensor that is whole is stored too, for those who read the files with the safetensors library.
    stored = store(place, tensor) if count or not is_shard else {}
    pieces = [{**stored, "start": start, "count": count}] if count else []
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"$": "tensor", "dtype": dtype, "shape": list(value.shape), "pieces": pieces}


def decode(node: Any, fetch: Callable[[Place, Any, Any], torch.Tensor], into: Any = None, place: Place = ()) -> Any:
    """Turn what `encode` gives back into nested state.

    Args:
        node: The encoded state, or a part of it.
        fetch: Takes a tensor's place, its node and what `into` holds there, and returns the tensor. That may be
            filled only later, so whatever is built from it here must share its memory.
        into: State of the same structure, or None.
        place: Where `node` is in the whole state.
    """
    if not isinstance(node, list | dict):
        return node

    def child(key: Any, item: Any) -> Any:
        target = None
        if isinstance(into, dict):
            target = into.get(key)
        elif isinstance(into, list | tuple | deque) and key in range(len(into)):
            target = into[key]
        return decode(item, fetch, target, (*place, key))

    if isinstance(node, list):
        return [child(index, item) for index, item in enumerate(node)]
    kind = node.get("$")
    if kind is None:
        return {key: child(key, item) for key, item in node.items()}
    if kind == "tensor":
        return fetch(place, node, into)
    if kind in MAPPINGS:
        pairs = ((decode(key, fetch), item) for key, item in node["items"])
        return MAPPINGS[kind]({key: child(key, item) for key, item in pairs})
    if kind in _TEXTS:
        _, _, from_text = _TEXTS[kind]
        return from_text(node["text"])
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
    if kind == "deque":
        return deque(items, node["maxlen"])
    return _COLLECTIONS[kind](items)


def digest(state: Any) -> str:
    """Hash every bit of a state, with its types and the order of its keys.

    Args:
        state: Anything that `encode` takes.
    """
    checksum = xxhash.xxh3_128()

    def absorb(place: Place, tensor: torch.Tensor) -> Any:
        checksum.update(tensor_bytes(tensor))
        return {}

    checksum.update(json.dumps(encode(state, absorb)).encode())
    return checksum.hexdigest()


def is_storable(state: Any) -> bool:
    """Whether `encode` takes some state.

    Args:
        state: Anything.
    """
    try:
        encode(state, lambda place, tensor: {})
    except UnstorableState:
        return False
    return True

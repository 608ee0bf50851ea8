"""Nested state as one string of bytes, for a rank to hand to another. Nothing is pickled."""

import json
from typing import Any

import torch

from resumable.storage.bundle import state_tree
from resumable.storage.bundle.tensor_file import tensor_bytes


def to_bytes(state: Any) -> bytes:
    """Return a line of JSON for anything that a checkpoint can hold, a `state`, and then its tensors' bytes."""
    values = bytearray()

    def store(place: state_tree.Place, tensor: torch.Tensor) -> dict[str, Any]:
        begin = len(values)
        values.extend(tensor_bytes(tensor))
        return {"bytes": [begin, len(values)], "is_on_host": tensor.is_cpu}

    tree = state_tree.encode(state, store)
    return json.dumps(tree).encode() + b"\n" + values


def from_bytes(data: bytes, accelerator: torch.device) -> Any:
    """Read the `data` that `to_bytes` has made. A tensor that was on an accelerator goes on this `accelerator`."""
    line, _, values = data.partition(b"\n")

    def fetch(place: state_tree.Place, node: Any, into: Any) -> torch.Tensor:
        tensor = torch.empty(node["shape"], dtype=state_tree.DTYPES[node["dtype"]], device="cpu")
        for piece in node["pieces"]:  # There is one, or none if it is empty.
            begin, end = piece["bytes"]
            tensor_bytes(tensor)[:] = values[begin:end]
            tensor = tensor if piece["is_on_host"] else tensor.to(accelerator)
        return tensor

    return state_tree.decode(json.loads(line), fetch)

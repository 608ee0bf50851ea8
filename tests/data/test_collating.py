"""The short cut beside torch's `default_collate` gives the same batches, and the same errors."""

import collections
import re

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import resumable as rs
from resumable.data.collating import quickest_default_collate

Pair = collections.namedtuple("Pair", ["inputs", "target"])


def row(number):
    return torch.arange(3.0) + number


def spelled_out(batch):
    """With the types of all containers and tensors, and the order of the keys."""
    if isinstance(batch, dict):
        return type(batch), [(key, spelled_out(value)) for key, value in batch.items()]
    if isinstance(batch, list | tuple):
        return type(batch), list(map(spelled_out, batch))
    return (type(batch), batch.dtype, batch.tolist()) if isinstance(batch, torch.Tensor) else batch


@pytest.mark.parametrize(
    "sample",
    [
        row,
        lambda n: (row(n), n, float(n), str(n), np.ones(2) * n, np.float32(n)),
        lambda n: {"b": row(n), "a": (row(n), {"name": str(n)}), "c": [n, row(n)]},
        lambda n: Pair(row(n), n),
        lambda n: collections.OrderedDict(inputs=row(n)),
        lambda n: (row(n), n) if n == 0 else [row(n), n],
        lambda n: (torch.nn.Parameter(row(n)), (), {}),
    ],
)
def test_the_batches_are_torchs(sample):
    samples = [sample(number) for number in range(4)]
    assert quickest_default_collate() is not default_collate
    assert spelled_out(quickest_default_collate()(samples)) == spelled_out(default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [],
        [(row(0), 0), (row(1),)],
        [(row(0),), (torch.zeros(2),)],
        [(row(0).to_sparse(),), (row(1).to_sparse(),)],
        [{"a": row(0)}, {"b": row(1)}],
        [(row(0), None), (row(1), None)],
    ],
)
def test_the_errors_are_torchs(samples):
    with pytest.raises((RuntimeError, TypeError, LookupError)) as torchs:
        default_collate(samples)
    with pytest.raises(torchs.type, match=re.escape(str(torchs.value))):
        quickest_default_collate()(samples)


@pytest.mark.parametrize(
    ("kind", "expected"), [(tuple, "own"), (collections.abc.Mapping, ["own"]), (torch.Tensor, [{"inputs": "own"}])]
)
def test_a_loader_follows_the_rules_that_a_script_gives_torch(monkeypatch, kind, expected):
    loader = rs.Loader([({"inputs": row(number)},) for number in range(2)], batch_size=2)
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: "own")
    assert list(loader) == [expected]

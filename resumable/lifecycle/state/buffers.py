"""Copying a model's buffers, such as the statistics of a batch norm, and putting them back."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from resumable.distributed.process_group import World
from resumable.objects.copies import assign
from resumable.samplers import derive_key

# One module's own buffers, by name.
_Table = dict[str, torch.Tensor | None]

# A key has 64 bits, and a float64, in which ranks exchange numbers, holds 53.
_SURPLUS_BITS = 11


class BufferCopy:
    """A copy of some models' buffers, with which the effect of forward passes on them can be undone.

    It copes with modules that replace a buffer, resize it or fill an empty one, as well as those that write to it.

    Args:
        models: The models whose buffers to copy.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._tables: list[_Table] = [module._buffers for model in models for module in model.modules()]
        self._slots: list[tuple[_Table, str]] = []
        self._originals: list[torch.Tensor | None] = []  # What each slot held at the last `take`.
        self._live: list[torch.Tensor] = []  # Those of them that have values.
        self._copies: list[torch.Tensor] = []  # The values that those had.

    def take(self) -> None:
        """Copy the buffers as they are now, in place of the last copy."""
        if sum(map(len, self._tables)) != len(self._slots):
            self._slots = [(table, name) for table in self._tables for name in table]
        if not self._slots:
            return
        self._originals = [table[name] for table, name in self._slots]
        self._live = [buffer for buffer in self._originals if buffer is not None and not is_lazy(buffer)]
        with torch.no_grad():
            if self._live and _forms(self._live) == _forms(self._copies):
                torch._foreach_copy_(self._copies, self._live)  # This runs in every step, so memory is reused.
            else:
                self._copies = [buffer.clone() for buffer in self._live]

    def put_back(self) -> None:
        """Give the models the buffers, and the values, that they had at the last `take`."""
        for (table, name), original in zip(self._slots, self._originals, strict=True):
            table[name] = original
        for buffer, copy in zip(self._live, self._copies, strict=True):
            assign(buffer, copy)

    def take_from_first(self, world: World) -> None:
        """Give every rank's models the buffers of rank 0, also where a forward pass has made or resized one.

        Call it on every rank. The copy is not changed.

        Args:
            world: The ranks.
        """
        if world.size == 1 or not any(self._tables):
            return
        present = [buffer for table in self._tables for buffer in table.values() if buffer is not None]
        forms_hash = derive_key(repr(_forms(present))) >> _SURPLUS_BITS
        ranks_have_same_forms = len(set(world.share(forms_hash))) == 1
        if ranks_have_same_forms:
            world.broadcast(present)
            return

        first_tables = world.on_first(self._tables_on_cpu)
        if world.rank == 0:
            return
        for table, first_table in zip(self._tables, first_tables, strict=False):
            table.update(tree_map_only(torch.Tensor, lambda buffer: buffer.to(world.device), first_table))

    def _tables_on_cpu(self) -> list[_Table]:
        return [tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(table)) for table in self._tables]


def _forms(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]

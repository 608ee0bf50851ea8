"""Telling on the accelerator whether a tensor has changed, without copying it to the host."""

import functools

import numpy as np
import torch
import torch.nn.functional as F

from resumable.devices.upload import upload_small

_WORD_BYTES = 4
_ROW_WORDS = 4096
_ROW_BYTES = _ROW_WORDS * _WORD_BYTES
_BLOCK_BYTES = 1024 * _ROW_BYTES  # Summing a block takes twice this much memory.


def row_checksums(tensor: torch.Tensor) -> torch.Tensor:
    """Return a 64-bit checksum for each 16 KiB of `tensor`, on its device.

    Each is the sum of the row's 32-bit words times odd random factors, modulo 2**64. A change of one word always shows,
    and any other change of a row is missed with a chance of about 2**-32 at worst.
    """
    data = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    factors = _factors(tensor.device)
    sums = []
    for block in data.split(_BLOCK_BYTES):
        if len(block) % _ROW_BYTES or block.storage_offset() % _WORD_BYTES or not len(block):
            block = F.pad(block, (0, _ROW_BYTES - len(block) % _ROW_BYTES))
        words = block.view(torch.int32).view(-1, _ROW_WORDS)
        sums.append((words * factors).sum(dim=1))
    return torch.cat(sums)


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    random_bits = np.random.PCG64(0).random_raw(_ROW_WORDS).view(np.int64)
    return upload_small(torch.from_numpy(random_bits | 1), device)

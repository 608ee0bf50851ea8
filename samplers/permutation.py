"""A shuffle of range(size) that can be read at any position without being built."""

import numpy as np

from .keys import Indices, Words, derive_key, scramble

# A Feistel network on a handful of bits favours some orders, so small ranges are sorted by noise instead.
_SORT_UP_TO = 4096
_ROUNDS = 6


def permuted(size: int, key: int, start: int, stop: int) -> Indices:
    """Return a slice of a random permutation of range(size). The cost does not grow with `size` or `start`.

    Args:
        size: How many numbers are permuted.
        key: A result of `derive_key`, which chooses the permutation.
        start: The slice's first position.
        stop: The position after its last.
    """
    if size <= _SORT_UP_TO:
        return np.argsort(scramble(np.arange(size, dtype=np.uint64), key))[start:stop]
    bits = (size - 1).bit_length()
    round_keys = [derive_key(key, "round", number) for number in range(_ROUNDS)]
    values = _feistel(np.arange(start, stop, dtype=np.uint64), bits, round_keys)
    # The network permutes a power of two. Following each cycle until it re-enters the range keeps it one-to-one.
    outside = np.flatnonzero(values >= size)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, round_keys)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: Words, bits: int, round_keys: list[int]) -> Words:
    """Map numbers of `bits` bits one-to-one. Each round mixes one half into the other, and swaps the two."""
    high_bits = bits // 2
    low_bits = bits - high_bits
    high = values >> np.uint64(low_bits)
    low = values & np.uint64((1 << low_bits) - 1)
    for key in round_keys:
        mixed = high ^ (scramble(low, key) >> np.uint64(64 - high_bits))
        high = low
        low = mixed
        # With an odd number of bits the halves differ in width, so the widths swap too.
        high_bits = low_bits
        low_bits = bits - high_bits
    return (high << np.uint64(low_bits)) | low

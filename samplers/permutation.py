"""A shuffle of range(size) that can be read at any position without being built."""

import numpy as np

from .keys import Indices, Words, derive_key, scramble

# A Feistel network on a handful of bits favours some orders, so small ranges are sorted by noise instead.
_SORT_UP_TO = 4096
_ROUNDS = 6


def permuted(size: int, key: int, start: int, stop: int) -> Indices:
    """Positions start to stop of the permutation that `key` names. The cost does not depend on `size` or `start`."""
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
    high_bits, low_bits = bits // 2, bits - bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
    for key in round_keys:
        high, low = low, high ^ (scramble(low, key) >> np.uint64(64 - high_bits))
        high_bits, low_bits = low_bits, high_bits
    return (high << np.uint64(low_bits)) | low

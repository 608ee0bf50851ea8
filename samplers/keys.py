"""Keys and keyed noise. Stored runs depend on every bit of these, so they use no library's random generator."""

import numpy as np
import xxhash
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]


def derive_key(*parts: int | str) -> int:
    """A 64-bit key for (seed, purpose, position...). Hashing keeps seed 1, epoch 2 apart from seed 2, epoch 1."""
    return xxhash.xxh3_64_intdigest((("%s/" * len(parts)) % parts)[:-1].encode())


def scramble(words: Words, key: int) -> Words:
    """Well-mixed 64-bit noise for each word: the SplitMix64 function, which never maps two words to one."""
    mixed = words * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(key)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniform(positions: Indices, key: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each."""
    return (scramble(positions.view(np.uint64), key) >> np.uint64(40)).astype(np.float64) * 2.0**-24

"""Keys and keyed noise. Stored runs depend on every bit of these, so they use no library's random generator."""

import numpy as np
import xxhash
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key for a place in a run. Hashing keeps seed 1, epoch 2 apart from seed 2, epoch 1.

    Args:
        *parts: Usually a seed, a purpose and a position, such as (7, "order", epoch).
    """
    # The same text as "/".join(map(str, parts)), but quicker, and this runs for every sample.
    template = "%s/" * len(parts)
    text = (template % parts)[:-1]
    return xxhash.xxh3_64_intdigest(text.encode())


def scramble(words: Words, key: int) -> Words:
    """Return well-mixed 64-bit noise for each word. This is SplitMix64, which never maps two words to one.

    Args:
        words: Unsigned 64-bit integers.
        key: A result of `derive_key`. Each key gives other noise.
    """
    mixed = words * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(key)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniform(positions: Indices, key: int) -> NDArray[np.float64]:
    """Return a random number in [0, 1) for each position.

    Args:
        positions: Integers. A position gets the same number whichever others are asked for with it.
        key: A result of `derive_key`.
    """
    top_24_bits = scramble(positions.view(np.uint64), key) >> np.uint64(40)
    return top_24_bits.astype(np.float64) * 2.0**-24

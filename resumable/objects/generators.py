"""The random generators of Python, NumPy and torch behind one interface.

So are counters: `itertools.count`, and the iterators over a range, a list or a tuple. They can only go forward.
"""

import ast
import itertools
import math
import operator
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# The generators behind the functions of `random` and `np.random`.
PYTHON_GLOBAL = random.random.__self__  # type: ignore[attr-defined]
NUMPY_GLOBAL = np.random.rand.__self__  # type: ignore[attr-defined]

_BIT_GENERATORS = {
    each.__name__: each
    for each in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
_COUNTERS: tuple[type, ...] = (itertools.count, type(iter(range(0))), type(iter([])), type(iter(())))
_ODD_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # PCG's own. It spreads a key over all 128 bits.


def is_generator_class(cls: type) -> bool:
    """Whether the objects of `cls` are generators that the functions here can handle."""
    known = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, *_COUNTERS)
    return issubclass(cls, known) and not issubclass(cls, random.SystemRandom)


def is_counter(value: Any) -> bool:
    """Whether `value` is a counter."""
    return isinstance(value, _COUNTERS)


def is_global(generator: Any) -> bool:
    """Whether `generator` is one that the run keys anyway."""
    keyed = [PYTHON_GLOBAL, NUMPY_GLOBAL, torch.default_generator, *torch.cuda.default_generators]
    return any(generator is each for each in keyed)


def state_of(generator: Any) -> Any:
    """A copy of the state of `generator`, as plain data."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if is_counter(generator):
        return _position(generator)
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Give `generator` a `state` from `state_of`. A counter can only go forward."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif is_counter(generator):
        steps = max(0, round(state - _position(generator)))
        deque(itertools.islice(generator, steps), maxlen=0)
    else:
        generator.set_state(state)


def sequence_behind(counter: Any) -> tuple[Callable[[int], Any], int]:
    """For a `counter`, a function that gives its item at any place, and the place of its next item.

    Places are counted as in `state_of`. The function raises IndexError beyond the end.
    """
    place = math.floor(_position(counter))
    if isinstance(counter, itertools.count):
        start, stride = (*ast.literal_eval(repr(counter).removeprefix("count").replace(")", ",)")), 1)[:2]
        return lambda other: start + (other - place) * stride, place
    _, (items,), *_ = counter.__reduce__()

    def item_at(other: int) -> Any:
        if other >= 0:
            raise IndexError(other)
        return items[-1] + (other + 1) * items.step if type(items) is range else items[other]

    return item_at, place


def move_past(counter: Any, place: int) -> None:
    """Make a `counter` give the item after `place` next, unless it is further already."""
    deque(itertools.islice(counter, max(0, place + 1 - math.floor(_position(counter)))), maxlen=0)


def recipe_of(generator: Any) -> str | None:
    """What `make` needs for a generator like `generator`, or None if it is of a subclass."""
    cls = type(generator)
    if cls is torch.Generator:
        return "torch" if generator.device.type == "cpu" else "accelerator"
    return {random.Random: "python", np.random.Generator: "numpy", np.random.RandomState: "legacy"}.get(cls)


def make(recipe: str, state: Any, accelerator: torch.device) -> Any:
    """Make a generator by its `recipe`, with a `state`. One that was on an accelerator goes on `accelerator`."""
    generator: Any
    if recipe == "python":
        generator = random.Random()
    elif recipe in ("numpy", "legacy"):
        bits = _BIT_GENERATORS[state["bit_generator"]]()
        generator = np.random.Generator(bits) if recipe == "numpy" else np.random.RandomState(bits)
    else:
        generator = torch.Generator(accelerator if recipe == "accelerator" else "cpu")
    set_state(generator, state)
    return generator


def seed(generator: Any, key: int) -> None:
    """Start the random `generator` anew from a `key` of 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, np.random.Generator):
        _seed_bits(generator.bit_generator, key)
    elif isinstance(generator._bit_generator, np.random.MT19937):
        generator.seed(key >> 32)
    else:
        generator.set_state({**type(generator._bit_generator)(key).state, "has_gauss": 0, "gauss": 0.0})


def _seed_bits(bits: Any, key: int) -> None:
    if type(bits) is np.random.PCG64:  # NumPy's default. This is ten times as quick as making a new one.
        words: Any = {"state": key * _ODD_MULTIPLIER % 2**128, "inc": 2 * key + 1}
        bits.state = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(key).state


def _position(counter: Any) -> float:
    """A number that grows by one with each item."""
    if not isinstance(counter, itertools.count):
        return -operator.length_hint(counter)
    start, _, stride = repr(counter).removeprefix("count(").removesuffix(")").partition(",")  # Nothing else shows it.
    return float(start) / (float(stride or 1) or 1)

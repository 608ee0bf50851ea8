"""The examples that graphs were compiled for. It is all plain values, which a checkpoint holds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self


class Input(NamedTuple):
    """The numbers of one tensor or integer that a compiled function reads.

    Args:
        numbers: A tensor's sizes and then its strides, or the integer alone.
        offset: Where a tensor begins in its storage.
        dynamic: The places in `numbers` where a graph takes any value.
    """

    numbers: tuple[int, ...]
    offset: int = 0
    dynamic: frozenset[int] = frozenset()

    def fixed(self) -> dict[int, int]:
        """The numbers that are not dynamic, by their place."""
        return {place: number for place, number in enumerate(self.numbers) if place not in self.dynamic}

    def with_dynamic(self, places: set[int]) -> Self:
        """Return a copy that is also dynamic at these `places`. Strides follow from the sizes, if one is dynamic."""
        dimensions = len(self.numbers) // 2
        dynamic = self.dynamic | places
        if any(place < dimensions for place in dynamic):
            dynamic |= set(range(dimensions, len(self.numbers)))
        return self._replace(dynamic=dynamic)


# The inputs of one call, by name.
Example = Mapping[str, Input]
# For each kind of call, its examples in the order in which they came. With none, each shape gets a graph of its own.
History = Mapping[str, tuple[Example, ...]]


def is_dynamic(example: Example) -> bool:
    """Whether the graph for an `example` takes other shapes too."""
    return any(each.dynamic for each in example.values())


def fits(example: Example, call: Example) -> bool:
    """Whether a `call` has the numbers that are fixed in an `example` of its kind."""
    return not any(_differences(example[name], each) for name, each in call.items())


def generalised(call: Example, earlier: Sequence[Example]) -> Example:
    """Make an example of a `call`, which is dynamic wherever it or the `earlier` examples of its kind differ."""
    example = {}
    for name, each in call.items():
        places: set[int] = set()
        for other in earlier:
            places |= other[name].dynamic | _differences(other[name], each)
        example[name] = each.with_dynamic(places)
    return example


def to_plain(history: History) -> dict[str, Any]:
    """Turn a `history` into what JSON can hold."""

    def plain(example: Example) -> dict[str, Any]:
        return {name: [each.numbers, each.offset, sorted(each.dynamic)] for name, each in example.items()}

    return {kind: [plain(example) for example in examples] for kind, examples in history.items()}


def from_plain(stored: Mapping[str, Any]) -> History:
    """Read what `to_plain` has `stored`."""

    def example(plain: Mapping[str, Any]) -> Example:
        return {name: Input(tuple(each[0]), each[1], frozenset(each[2])) for name, each in plain.items()}

    return {kind: tuple(example(plain) for plain in examples) for kind, examples in stored.items()}


def _differences(example: Input, call: Input) -> set[int]:
    return {place for place, number in example.fixed().items() if call.numbers[place] != number}

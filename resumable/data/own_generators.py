"""The random generators that a data set, a transform or a collate function owns, keyed like the global ones.

Left alone, such a generator gives the same numbers in every worker and epoch, and other numbers after a resume.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from resumable.objects import generators
from resumable.objects.kinds import Kind
from resumable.objects.walk import Scope, walk
from resumable.samplers import derive_key

# The search goes outwards from the data set. What comes after this many objects is its records.
_MOST_OBJECTS = 20_000
_LONGEST_CONTAINER = 100

# By their ids, the generators that have been seeded for one batch, each with the state that it had before.
Lent = dict[int, tuple[Any, Any]]


def give_back(lent: Lent) -> None:
    """Give the `lent` generators their states again. The loss may draw from one too, and with workers sees no trace."""
    for generator, state in lent.values():
        generators.set_state(generator, state)
    lent.clear()


class OwnGenerators:
    """The generators that can be reached from some objects.

    Args:
        owners: The objects, each after its path, such as "data" in "data.transform.rng".
        patterns: The paths that the user has left out.
        lent: Gets each generator that is seeded, for `give_back`.
        apart_from: Objects not to look into.
    """

    def __init__(
        self, owners: Sequence[tuple[str, Any]], patterns: Sequence[str], lent: Lent, apart_from: Sequence[Any] = ()
    ) -> None:
        self._owners = owners
        self._lent = lent
        self._scope = Scope(set(map(id, apart_from)), patterns=patterns, longest=_LONGEST_CONTAINER, enters_data=True)
        self._by_path: dict[str, Any] = {}
        self.has_been_used = False
        self._search()

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_path.values())

    def seed(self, *position: int | str) -> None:
        """Key each generator by `position` and by its own path."""
        for path, generator in self._by_path.items():
            if id(generator) not in self._lent:
                self._lent[id(generator)] = (generator, generators.state_of(generator))
            generators.seed(generator, derive_key(*position, path))

    def must_repeat(self) -> bool:
        """Ask after each use of the owners. The first may make or seed a generator, and then does not count."""
        if self.has_been_used:
            return False
        self.has_been_used = True
        self._search()
        return bool(self)

    def _search(self) -> None:
        nodes = itertools.islice(walk(self._owners, self._scope), _MOST_OBJECTS)
        found = (node for node in nodes if node.kind is Kind.GENERATOR)
        self._by_path = {node.path: node.value for node in found if not generators.is_counter(node.value)}


class SampleGenerators:
    """For each sample of a data set, the generators that reading it may draw from.

    Args:
        dataset: The data set.
        patterns: The paths that the user has left out.
        lent: Gets each generator that is seeded.
    """

    def __init__(self, dataset: Any, patterns: Sequence[str], lent: Lent) -> None:
        self._lent = lent
        self._dataset = dataset
        self._patterns = patterns
        self._is_wrapped = type(dataset) in (Subset, ConcatDataset)
        self._by_part: dict[int, OwnGenerators] = {}

    @property
    def may_exist(self) -> bool:
        """False once a read has shown that the data set has none, so that its samples cost no extra time."""
        own = self._by_part.get(id(self._dataset))  # A wrapper's parts are searched one by one.
        return own is None or bool(own) or not own.has_been_used

    def of(self, index: Any) -> OwnGenerators:
        """Those for the sample `index`, or with None for any."""
        part = _part_with(self._dataset, index) if self._is_wrapped else self._dataset
        if id(part) not in self._by_part:
            self._by_part[id(part)] = OwnGenerators([("data", part)], self._patterns, self._lent)
        return self._by_part[id(part)]


def generators_of_stream(stream: Any, collate: Any, patterns: Sequence[str], lent: Lent) -> OwnGenerators:
    """The generators of a `stream`'s transforms and of `collate`. `patterns` and `lent` are as for `OwnGenerators`.

    The stream's own are not among them, as ranks may count on drawing the same shuffle from those.
    """
    attributes = getattr(stream, "__dict__", {})
    transforms = [(f"data.{name}", value) for name, value in attributes.items() if callable(value)]
    others = [value for value in attributes.values() if not callable(value)]
    return OwnGenerators([*transforms, ("collate", collate)], patterns, lent, apart_from=[stream, *others])


def _part_with(dataset: Any, index: Any) -> Any:
    """The data set inside torch's wrappers that holds a sample. Keying only its generators saves time."""
    while type(dataset) in (Subset, ConcatDataset) and isinstance(index, int) and 0 <= index < len(dataset):
        if type(dataset) is Subset:
            index = int(dataset.indices[index])
            dataset = dataset.dataset
        else:
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
            dataset = dataset.datasets[number]
    return dataset

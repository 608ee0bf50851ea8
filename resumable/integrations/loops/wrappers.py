"""What stands between `run.loop` and its `for` statement: enumerate, a progress bar, or something that a resume upsets.

These are in no variable, and Python's stack of values cannot be read. So they are looked for among all objects, once
for each `for` statement.
"""

import ctypes
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

from resumable.errors import ResumableError
from resumable.integrations.loops.level import Site
from resumable.objects.frames import read_variables, set_local
from resumable.objects.ownership import is_users_frame, package_of, package_of_frame

_OF_ITERTOOLS = (each for each in vars(itertools).values() if isinstance(each, type) and issubclass(each, Iterator))
_WRAPPERS = frozenset({enumerate, zip, map, filter, *_OF_ITERTOOLS})


def wrappers_around(iterator_id: int, site: Site) -> list[Any]:
    """The built-in iterators that are asking for an item at a `site`, from the iterator with this `iterator_id`."""

    def leads_here(wrapper: Any) -> bool:
        parts = [each for part in gc.get_referents(wrapper) for each in (part if type(part) is tuple else [part])]
        return any(
            id(part) == iterator_id
            or (type(part) is types.GeneratorType and part.gi_running and part.gi_frame in site.generators)
            or (type(part) in _WRAPPERS and leads_here(part))
            for part in parts
        )

    return [each for each in gc.get_objects() if type(each) in _WRAPPERS and leads_here(each)]


def require_harmless(wrappers: list[Any], site: Site) -> None:
    """Refuse `wrappers` at a `site` that would lose their place at a resume."""
    for wrapper in wrappers:
        name = type(wrapper).__name__
        if name != "enumerate" or not _can_set_counts():
            raise ResumableError(
                f"In {site.line}, {name}(...) is around run.loop(...), so it would begin anew at each resume. "
                f"Put run.loop outermost: run.loop({name}(...)).",
                kind="wrapped_loop",
            )


class FirstItems:
    """Checks that the user's generators at a site pass on each item as they get it, and do not read ahead.

    Args:
        iterator_id: That of the loop's iterator, whose first item is being asked for.
        site: Where.
        is_stage: Whether the loop is inside no other, so that the run must save the moment that it is left.
    """

    def __init__(self, iterator_id: int, site: Site, is_stage: bool) -> None:
        self._iterator_id = iterator_id
        self._site = site
        wrappers = wrappers_around(iterator_id, site)
        require_harmless(wrappers, site)
        if is_stage and site.loop and site.loop.may_be_left:
            _require_unheld({iterator_id, *map(id, wrappers)}, site)
        self._counts = {id(wrapper): _count_of(wrapper) for wrapper in wrappers}
        self._places = {frame: frame.f_lasti for frame in site.generators if is_users_frame(frame)}

    def check_second(self) -> None:
        """Call it when the second item is being asked for."""
        if not self._places:
            return
        wrappers = wrappers_around(self._iterator_id, self._site) if self._counts else []
        has_counted = all(_count_of(wrapper) == self._counts.get(id(wrapper), -2) + 1 for wrapper in wrappers)
        for frame, place in self._places.items():
            if frame.f_lasti != place or not has_counted:
                name = frame.f_code.co_name
                raise ResumableError(
                    f"In {self._site.line}, {name}(...) does not pass on each item of run.loop(...) as it gets it, so "
                    f"a resume would lose some. Put run.loop outermost: run.loop({name}(...)).",
                    kind="wrapped_loop",
                )


def move_on(iterator_id: int, site: Site, count: int) -> None:
    """Make the wrappers at a `site`, around the iterator with this `iterator_id`, count as if after `count` items."""
    wrappers = wrappers_around(iterator_id, site)
    require_harmless(wrappers, site)
    for wrapper in wrappers:
        _counter_in(wrapper).value += count
    for frame in site.generators:
        if package_of_frame(frame) == "tqdm" and "last_print_n" in frame.f_code.co_varnames:
            bar = frame.f_locals["self"]
            bar.initial = bar.n = bar.last_print_n = bar.n + count
            set_local(frame, "n", bar.n)
            set_local(frame, "last_print_n", bar.n)


def _require_unheld(iterator_ids: set[int], site: Site) -> None:
    """A `break` shows only in that the loop's iterator is dropped."""
    for variable in read_variables([site.frame]).values():
        attributes = getattr(variable.value, "__dict__", {}) if package_of(type(variable.value)) == "tqdm" else {}
        if not iterator_ids.isdisjoint(map(id, [variable.value, *attributes.values()])):
            raise ResumableError(
                f"The variable {variable.name} holds the iterator of the loop in {site.line}, so the run would not "
                "notice its `break`. Let the variable hold only run.loop(...), or tqdm(run.loop(...)), and write "
                f"`for index, item in enumerate({variable.name}):`.",
                kind="wrapped_loop",
            )


def _count_of(wrapper: Any) -> int:
    _, (_, count) = wrapper.__reduce__()
    return count


def _counter_in(wrapper: Any) -> ctypes.c_ssize_t:
    """An enumerate has no way to set its count, which is the first field after the header that every object has."""
    return ctypes.c_ssize_t.from_address(id(wrapper) + object.__basicsize__)


def _can_set_counts() -> bool:
    trial = enumerate("", 123_456_789)
    return _counter_in(trial).value == _count_of(trial)

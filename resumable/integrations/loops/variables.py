"""Which of a script's variables are state."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from resumable.data.passes import StandIn
from resumable.integrations.loops.level import Level
from resumable.objects.changes import ChangeApplier, ChangePacker, is_tool
from resumable.objects.control_flow import is_needed
from resumable.objects.copies import ABSENT
from resumable.objects.frames import Variable, VariableReader, is_function, name_in, read_variables, set_variable
from resumable.objects.kinds import Kind, is_optimizer, kind_of
from resumable.objects.ownership import package_of
from resumable.objects.tables import is_table
from resumable.storage.secrets import Redactor

_PLAIN = frozenset({int, float, bool, str, type(None)})
_SMALL_TENSOR = 1024
_MOST_LOOKED_AT = 100
_DEEPEST = 3
_DATA_PACKAGES = ("datasets", "pandas", "polars", "pyarrow", "numpy")


class Variables:
    """The variables of the code that runs one stage's loops.

    Args:
        levels: The loops that are running. The list is the caller's, and changes.
        patterns: The names that the user has left out.
        redactor: Knows a credential, which is never saved.
    """

    def __init__(self, levels: Sequence[Level], patterns: Sequence[str], redactor: Redactor) -> None:
        self._redactor = redactor
        self._levels = levels
        self._patterns = patterns
        self._stage_frames = set(levels[0].frames)
        self._rewound: dict[str, Variable] | None = None
        self._reader_key: list[Any] = []
        self._first = {key: variable.value for key, variable in self.read().items()}
        self._changed: set[str] = set()

    @property
    def frames(self) -> list[Any]:
        """The frames of all the running loops."""
        return list(dict.fromkeys(frame for level in self._levels for frame in level.frames))

    def read(self) -> dict[str, Variable]:
        """All of them as they are now, by key."""
        if self._rewound is not None:
            return self._rewound
        variables = read_variables(self.frames).items()
        return {key: variable for key, variable in variables if not self._is_left_out(variable.name)}

    def mark(self) -> dict[str, Any]:
        """Between two steps, note the values that a checkpoint would need. Returns those that can be written to."""
        key = [(frame, frame.f_lasti) for level in self._levels for frame in level.frames]
        if key != self._reader_key:
            self._reader_key = key
            self._reader = VariableReader(self.frames, lambda variable: not self._is_left_out(variable.name))
            self._needed = {key for key, variable in self._reader.variables.items() if self._may_be_read(variable)}
        # Not the others, such as the last batch's activations, whose memory the next step may need.
        values = self._reader.values().items()
        self._marked = {key: value for key, value in values if key in self._needed or type(value) in _PLAIN}
        return {key: value for key, value in self._marked.items() if type(value) not in _PLAIN}

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Let `read` give the values of the `mark`, until `undo` is closed. The script's own variables stay."""
        undo.callback(setattr, self, "_rewound", None)
        self._rewound = {key: self._reader.variables[key]._replace(value=each) for key, each in self._marked.items()}

    def still_needed(self) -> dict[str, Variable]:
        """Those that the script may read before it assigns them, by key."""
        return {key: variable for key, variable in self.read().items() if self._may_be_read(variable)}

    def left_out(self) -> set[int]:
        """The ids of the values of those that the user has left out."""
        variables = read_variables(self.frames).values() if self._patterns else ()
        return {id(variable.value) for variable in variables if self._is_left_out(variable.name)}

    def set(self, key: str, value: Any) -> None:
        """Give the variable with this `key` a saved `value`. Every later checkpoint will hold it too."""
        self._changed.add(key)
        if not self._is_left_out(name_in(key)):
            set_variable(self.frames, key, value)

    def is_state(self, key: str, variable: Variable) -> bool:
        """Whether the loops change the `variable` with this `key`. All others are as the script now gives them."""
        if variable.namespace is None and variable.frame not in self._stage_frames:
            # Its function was called inside the stage. A number that it was given may be a limit that has been edited.
            is_changed = not (variable.is_argument and kind_of(variable.value) is Kind.ATOM)
        else:
            is_changed = self._first.get(key, ABSENT) is not variable.value
        loops = (level.loops.get(variable.frame) for level in self._levels)
        if is_changed or any(loop and variable.name in loop.assigned for loop in loops):
            self._changed.add(key)
        if key not in self._changed:
            return False
        return type(variable.value) is not str or self._redactor.value(variable.value, variable.name) == variable.value

    def capture(self, packer: ChangePacker, apart_from: Mapping[str, Any]) -> dict[str, Any]:
        """Pack those that are state with a `packer`, `apart_from` some that are saved in another way, by key."""
        stored = {}
        for key, variable in self.read().items():
            if key in apart_from or not self.is_state(key, variable):
                continue
            if not (is_small(variable.value) or self._may_be_read(variable)):
                continue  # Such as the last batch's activations.
            packed = packer.pack_value(variable.name, variable.value)
            if packed is not ABSENT:
                stored[key] = packed
                packer.findings.saved.append(variable.name)
            elif not (self._is_carried_over(variable) and _affects_training(variable.value)):
                del packer.findings.unstorable[variable.name]
        return stored

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        """Set the variables that `capture` has `stored`, through an `applier`."""
        for key, packed in stored.items():
            if (value := applier.unpack_value(name_in(key), packed)) is not ABSENT:
                self.set(key, value)

    def carried_without_copy(self) -> Iterator[Variable]:
        """Those that an epoch leaves for the next, and whose values are of a kind that no checkpoint can hold."""
        for key, variable in self.read().items():
            value = variable.value
            is_opaque_data = package_of(type(value)) in _DATA_PACKAGES and kind_of(value) is Kind.OPAQUE
            if (kind_of(value) is Kind.ITERATOR or is_opaque_data) and not is_table(value):
                loop = self._levels[0].loops.get(variable.frame)
                is_carried = loop and is_needed(variable.frame.f_code, loop.body, variable.name)
                if is_carried and self._first.get(key) is not value:
                    yield variable

    def names_in_loops(self) -> frozenset[str]:
        """All that the bodies of the running loops name."""
        return frozenset().union(*(loop.named for level in self._levels for loop in level.loops.values()))

    def _may_be_read(self, variable: Variable) -> bool:
        frame = variable.frame
        if self._rewound is not None:
            return True
        if variable.namespace is not None and (is_function(frame) or variable.namespace is not frame.f_globals):
            return True  # Any other code may read a global.
        if "__file__" not in frame.f_globals and not is_function(frame):
            return True  # So may a notebook's next cell.
        heads = [level.loops[frame].head for level in self._levels if frame in level.loops]
        return any(is_needed(frame.f_code, offset, variable.name) for offset in (frame.f_lasti, *heads))

    def _is_carried_over(self, variable: Variable) -> bool:
        """Whether the next iteration may use it before making it anew."""
        level = self._levels[-1]
        loop = level.loops.get(variable.frame)
        if level.ending or loop is None:
            return len(self._levels) > 1
        return is_needed(variable.frame.f_code, loop.body, variable.name)

    def _is_left_out(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)


class Older:
    """The objects that some variables hold at one moment, to tell later which ones are new.

    Args:
        variables: By key.
    """

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._references: dict[int, Any] = {}
        for variable in variables.values():
            self._add(variable.value, depth=0)

    def ids(self) -> set[int]:
        """The ids of those that still exist."""
        references = self._references.items()
        return {number for number, each in references if type(each) is not weakref.ref or each() is not None}

    def _add(self, value: Any, depth: int) -> None:
        value = _unwrapped(value)
        kind = kind_of(value)
        if kind is Kind.ATOM or id(value) in self._references:
            return
        # A model that the script drops must free its memory. What cannot be referred to weakly is kept, for its id.
        self._references[id(value)] = weakref.ref(value) if type(value).__weakrefoffset__ else value
        if depth < _DEEPEST and not isinstance(value, nn.Module) and not is_optimizer(value):
            for part in itertools.islice(_parts_of(value, kind), _MOST_LOOKED_AT):
                self._add(part, depth + 1)


def roots_in(variables: Mapping[str, Variable]) -> list[tuple[str, Any]]:
    """What some `variables` hold, and each attribute of a `self`, after their names."""
    values = [(variable.name, variable.value) for variable in variables.values()]
    values += [(f"self.{name}", each) for _, name, each in attributes_of_self(variables)]
    return [(name, _unwrapped(value)) for name, value in values if kind_of(value) is not Kind.ATOM]


def attributes_of_self(variables: Mapping[str, Variable]) -> Iterator[tuple[str, str, Any]]:
    """For each `self` among some `variables`, its key with the name and the value of each attribute."""
    for key, variable in variables.items():
        if variable.name == "self":
            for name, value in getattr(variable.value, "__dict__", {}).items():
                if not (isinstance(variable.value, nn.Module) and name.startswith("_")):
                    yield key, name, value


def is_small(value: Any) -> bool:
    """Whether `value` is a number, a string or a small tensor."""
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and value.numel() <= _SMALL_TENSOR
    return kind_of(value) is Kind.ATOM


def _unwrapped(value: Any) -> Any:
    """What `run.loop` was given, if `value` is its result."""
    return value.original if type(value) is StandIn else value


def _affects_training(value: Any) -> bool:
    """Of what cannot be stored, a progress bar, a file or a figure does not."""
    is_data = isinstance(value, DataLoader | Dataset | Sampler) or package_of(type(value)) in _DATA_PACKAGES
    return is_data or not is_tool(value) or kind_of(value) is Kind.FUNCTION


def _parts_of(value: Any, kind: Kind) -> Iterator[Any]:
    if kind in (Kind.CONTAINER, Kind.TUPLE):
        return iter(dict.values(value) if isinstance(value, dict) else value)
    return iter(getattr(value, "__dict__", {}).values() if kind is Kind.OBJECT else ())

"""Reading compiled code, to learn how it uses a name.

`self.hidden = h` carries a tensor into the next step if some code reads `self.hidden`. If none does, it is only a
record of the last batch. The values cannot tell the two apart, but the code can.
"""

import contextlib
import dis
import enum
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from resumable.objects.control_flow import nested_code
from resumable.objects.ownership import is_users, package_of

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_NAMED = ("_ATTR", "_METHOD", "_DEREF", "_GLOBAL", "_NAME")
_BY_STRING = {"getattr", "hasattr", "vars", "__dict__"}
_DRAWING = {"next", "__next__", "send", "islice", "zip"}
_SHARING_MEMORY = {"numpy", "all_reduce", "broadcast"}
_FILLING_METHODS = {"append", "appendleft", "extend", "clear"}
_ACCUMULATING_METHODS = {"add", "add_", "update"}


class Use(enum.Enum):
    """What code does with a name."""

    READ = enum.auto()  # y = x + 1
    TEST = enum.auto()  # if x is None, which is a read too
    ASSIGN = enum.auto()  # x = y
    ASSIGN_IF = enum.auto()  # if y: x = z, which is an assignment too
    FILL = enum.auto()  # x[key] = y, or x.append(y)
    ACCUMULATE = enum.auto()  # x += y, or x[key] += y


class KnownCode:
    """The code of some classes and functions. It is gathered only when a question is asked, which is rare.

    Args:
        may_pack_tools: Whether a checkpoint may hold new functions, loaders and tables.
    """

    def __init__(self, may_pack_tools: bool = False) -> None:
        self.may_pack_tools = may_pack_tools
        self._definitions: dict[int, Any] = {}
        self._loose_code: list[types.CodeType] = []
        self._loose_namespaces: list[dict[str, Any]] = []
        self._uses: dict[str, set[Use]] = {}
        self._functions: list[types.FunctionType] | None = None

    def add(self, definitions: Iterable[Any]) -> None:
        """Take in more `definitions`, which are classes and functions."""
        if new := {id(each): each for each in definitions if id(each) not in self._definitions}:
            self._definitions |= new
            self._functions = None
            self._uses = {}

    def add_frame(self, frame: types.FrameType) -> None:
        """Take in the code of a running `frame`, such as the user's loop, and the user's functions that it names."""
        if any(code is frame.f_code for code in self._loose_code):
            return
        self._loose_code.append(frame.f_code)
        self._loose_namespaces.append(frame.f_globals)
        self._uses = {}
        named = (frame.f_globals.get(name) for code in nested_code(frame.f_code) for name in code.co_names)
        self.add(each for each in named if isinstance(each, types.FunctionType | type) and is_users(each))

    def is_only_written(self, name: str) -> bool:
        """Whether the code writes `name`, and nothing depends on what it held before."""
        uses = self.uses(name)
        return bool(uses) and uses <= {Use.ASSIGN, Use.ASSIGN_IF, Use.FILL}

    def uses(self, name: str) -> set[Use]:
        """All that the code does with `name`."""
        if name not in self._uses:
            self._uses[name] = {use for code in self._code() for use in uses_in(code, name)}
        return self._uses[name]

    def may_write_uncounted(self) -> bool:
        """Whether the code may write to a tensor in a way that torch does not count, as through `.data`."""
        return any(
            _writes_through_data(each) for code in self._code() if not _only_builds(code) for each in nested_code(code)
        )

    def draws_from(self, name: str) -> bool:
        """Whether any code but a constructor may take the next item of the iterator `name`."""
        drawing = (
            code for code in self._code() if code.co_name != "__init__" and not _DRAWING.isdisjoint(code.co_names)
        )
        return any(Use.READ in uses_in(code, name) for code in drawing)

    def names_beside(self, name: str) -> set[str]:
        """All the names in the functions that assign `name`."""
        assigning = (code for code in self._code() if Use.ASSIGN in uses_in(code, name))
        return {other for code in assigning for other in (*code.co_names, *code.co_freevars) if other != name}

    def users_code(self) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """That of the frames and of the user's functions, each with its globals."""
        functions = [(each.__code__, each.__globals__) for each in self._all_functions() if is_users(each)]
        return [*zip(self._loose_code, self._loose_namespaces, strict=True), *functions]

    def packages(self) -> set[str]:
        """The packages that the code is from, and those that its modules have imported."""
        used = [function.__globals__ for function in self._all_functions()] + self._loose_namespaces
        namespaces = {id(namespace): namespace for namespace in used}.values()
        values = [value for namespace in namespaces for value in list(namespace.values())]
        imported = [each for each in values if issubclass(type(each), type | types.FunctionType | types.ModuleType)]
        own = {str(namespace.get("__name__")).partition(".")[0] for namespace in namespaces}
        return own | set(map(package_of, [*self._definitions.values(), *imported]))

    def _code(self) -> list[types.CodeType]:
        return [function.__code__ for function in self._all_functions()] + self._loose_code

    def _all_functions(self) -> list[types.FunctionType]:
        if self._functions is None:
            seen: dict[int, Any] = {}
            pending = list(self._definitions.values())
            while pending:
                definition = pending.pop()
                if id(definition) not in seen:
                    seen[id(definition)] = definition
                    pending += _related(definition)
            self._functions = [each for each in seen.values() if isinstance(each, types.FunctionType)]
        return self._functions


def _related(definition: Any) -> Iterator[Any]:
    """The code that a definition may run: a class's methods and its module's functions, or what a function wraps."""
    members: list[Any] = []
    if isinstance(definition, type):
        members = [*definition.__bases__, *vars(definition).values()]
        if not is_users(definition) and (module := sys.modules.get(definition.__module__)):
            members += [each for each in vars(module).values() if type(each) is types.FunctionType]
    elif isinstance(definition, types.FunctionType):
        for cell in definition.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                members.append(cell.cell_contents)
    elif isinstance(definition, property):
        members = [definition.fget, definition.fset]
    elif isinstance(definition, staticmethod | classmethod):
        members = [definition.__func__]
    code_kinds = (type, types.FunctionType, property, staticmethod, classmethod)
    return (member for member in members if issubclass(type(member), code_kinds))


def _only_builds(code: types.CodeType) -> bool:
    """Whether some `code` runs before training. torch's own is careful to have its writes counted."""
    return "init" in code.co_name or code.co_name == "reset_parameters" or code.co_filename.startswith(_TORCH_FOLDER)


@functools.lru_cache(4096)
def _writes_through_data(code: types.CodeType) -> bool:
    """Whether some `code` takes a `.data`, and also has a way to write to it. `args.data` is mostly a path."""
    if "data" not in code.co_names:
        return False
    instructions = list(dis.get_instructions(code))
    uses = [
        each
        for before, each in itertools.pairwise(instructions)
        if each.argval == "data" and each.opname.endswith("_ATTR") and before.argval not in ("self", "utils")
    ]
    in_place = (name for name in code.co_names if name.endswith("_") and not name.startswith(("__", "clip_grad")))
    has_other_ways = any(in_place) or not _SHARING_MEMORY.isdisjoint(code.co_names) or ("out",) in code.co_consts
    # `p.data[0] = 1` and `p.data += 1` begin where their target does.
    targets = _writes_by_start(instructions)
    return any(has_other_ways or (span := _span(each)) is None or span[:2] in targets for each in uses)


def uses_in(code: types.CodeType, name: str) -> set[Use]:
    """How some `code` uses the attribute, global or closure variable `name`."""
    uses: set[Use] = set()
    for each in nested_code(code):
        if name in each.co_consts and not _BY_STRING.isdisjoint(each.co_names):
            uses |= {Use.READ, Use.TEST}
        if name in each.co_names or name in each.co_freevars or name in each.co_cellvars:
            uses |= _uses_in_one(each, name)
    return uses


@functools.lru_cache(4096)
def _uses_in_one(code: types.CodeType, name: str) -> frozenset[Use]:
    instructions = list(dis.get_instructions(code))
    writes = _writes_by_start(instructions)
    branches = [each for each in instructions if each.opname.startswith("POP_JUMP")]
    uses = set()
    just_assigned: set[str | None] = set()  # The owners whose `name` was assigned on the only way to here.
    for place, instruction in enumerate(instructions):
        if instruction.is_jump_target:
            just_assigned.clear()
        if instruction.argval != name or not instruction.opname.endswith(_NAMED):
            continue
        owner = instructions[place - 1].argrepr if instruction.opname.endswith(("_ATTR", "_METHOD")) else None
        if not instruction.opname.startswith("LOAD_"):
            uses.add(Use.ASSIGN)
            if any(branch.offset < instruction.offset < branch.argval for branch in branches):
                uses.add(Use.ASSIGN_IF)
            just_assigned.add(owner)
        elif owner not in just_assigned or Use.ACCUMULATE in uses:
            span = _span(instruction)
            uses.add(writes.get(span[:2], Use.READ) if span else Use.READ)
            following = instructions[place + 1].opname
            if "JUMP_" in following or following == "TO_BOOL":
                uses.add(Use.TEST)
    return frozenset(uses)


def _writes_by_start(instructions: list[dis.Instruction]) -> dict[tuple[int | None, ...], Use]:
    """By line and column, the expressions that are written to. A name that is loaded there only leads the way."""
    reading = [each for each in instructions if each.opname.startswith(("LOAD_", "BINARY_"))]
    read_spans = {_span(each) for each in reading if each.opname != "LOAD_CONST"}  # `return None` has any span.
    writes = {}
    for instruction in instructions:
        span = _span(instruction)
        method = instruction.argval if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
        if span and instruction.opname.startswith("STORE_"):
            writes[span[:2]] = Use.ACCUMULATE if span in read_spans else Use.FILL
        elif span and (method in _FILLING_METHODS or method in _ACCUMULATING_METHODS):
            writes[span[:2]] = Use.FILL if method in _FILLING_METHODS else Use.ACCUMULATE
    return writes


def _span(instruction: dis.Instruction) -> tuple[int | None, ...] | None:
    where = instruction.positions
    if where is None or where.col_offset is None:
        return None
    return where.lineno, where.col_offset, where.end_lineno, where.end_col_offset

"""Reading compiled code, to learn where a `for` loop is, what it assigns, and which variables are still needed."""

import dis
import functools
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF", "CLOSURE")
_NO_WAY_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


class ForLoop(NamedTuple):
    """A `for` statement.

    Args:
        head: The offset of the instruction that takes the next item.
        body: That of the first instruction after it.
        inside: Those of all the instructions in its body.
        assigned: The variables that it assigns.
        named: All the variables and attributes that its body names.
        may_be_left: Whether it has a `break` or a `return`.
    """

    head: int
    body: int
    inside: frozenset[int]
    assigned: frozenset[str]
    named: frozenset[str]
    may_be_left: bool


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Some `code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The names of the globals in some `code`, and all its other names."""
    instructions = [instruction for each in nested_code(code) for instruction in dis.get_instructions(each)]
    global_names = {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}
    other_names = {name for each in nested_code(code) for name in each.co_names if not name.startswith("__")}
    return sorted(global_names - {"__name__"}), sorted(other_names)


@functools.lru_cache(1024)
def for_loop_at(code: types.CodeType, offset: int) -> ForLoop | None:
    """The `for` statement in some `code` that takes its next item at `offset`, if one does.

    A comprehension is none, as what it has collected so far is in no variable.
    """
    instructions = _instructions(code)
    head = instructions.get(offset)
    if head is None or head.opname != "FOR_ITER" or code.co_name in _COMPREHENSIONS:
        return None
    inside = {each for each in instructions if offset < each < head.argval} | _leading_back_to(offset, code)
    body = [instructions[each] for each in sorted(inside)]
    before = [each.opname for each in instructions.values() if each.offset < offset]
    if "SWAP" in before[-2:]:  # Only a comprehension that was compiled into its function begins so.
        return None
    assigned = {name for each in body for action, name in _actions(each) if action == "STORE"}
    named = {name for each in body for _, name in _actions(each)}
    named |= {each.argval for each in body if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    may_be_left = any(each.opname.startswith("RETURN") or _jumps_out(each, offset, inside) for each in body)
    last = instructions[max(each for each in inside if each < head.argval)]
    may_be_left |= last.opname == "POP_TOP"  # A `break` at the very end needs no jump.
    return ForLoop(offset, body[0].offset, frozenset(inside), frozenset(assigned), frozenset(named), may_be_left)


def instruction_of(frame: types.FrameType) -> int:
    """The offset of the instruction that a `frame` is at. In a call, `f_lasti` may point behind its beginning."""
    instructions = _instructions(frame.f_code)
    return next(offset for offset in range(frame.f_lasti, -1, -2) if offset in instructions)


def is_leaving_loop(frame: types.FrameType) -> bool:
    """While `frame` drops a loop's iterator, whether a `break` or a `return` does so, and not an error."""
    instruction = _instructions(frame.f_code).get(frame.f_lasti)
    return instruction is not None and instruction.opname in ("POP_TOP", "POP_ITER")


@functools.lru_cache(4096)
def is_needed(code: types.CodeType, offset: int, name: str) -> bool:
    """Whether some `code`, going on at `offset`, may read the variable `name` before it assigns it."""
    instructions = _instructions(code)
    is_shared = any(name in (*inner.co_names, *inner.co_freevars) for inner in list(nested_code(code))[1:])
    is_shared = is_shared or name in code.co_freevars
    seen = set()
    pending = [max(each for each in instructions if each <= offset)]
    while pending:
        instruction = instructions[pending.pop()]
        if instruction.offset in seen:
            continue
        seen.add(instruction.offset)
        first_action = next((action for action, each in _actions(instruction) if each == name), None)
        if first_action == "STORE":
            continue
        # There is no telling when another function reads it. It is taken to do so in the next loop, or at the end.
        if first_action or (is_shared and instruction.opname.startswith(("FOR_ITER", "RETURN"))):
            return True
        pending += _successors(code)[instruction.offset]
    return False


@functools.lru_cache(256)
def _instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}


@functools.lru_cache(256)
def _successors(code: types.CodeType) -> dict[int, list[int]]:
    """For each instruction's offset, those that may run next."""
    offsets = list(_instructions(code))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    successors = {}
    for offset, following in zip(offsets, [*offsets[1:], None], strict=True):
        instruction = _instructions(code)[offset]
        targets = [handler.target for handler in handlers if handler.start <= offset < handler.end]
        if instruction.opcode in dis.hasjrel:
            targets.append(instruction.argval)
        if following is not None and not instruction.opname.startswith(_NO_WAY_ON):
            targets.append(following)
        successors[offset] = targets
    return successors


def _leading_back_to(head: int, code: types.CodeType) -> set[int]:
    """The instructions from which a loop goes on. Since Python 3.12, its `except` blocks are at the code's end."""
    predecessors = defaultdict(list)
    for offset, targets in _successors(code).items():
        for target in targets:
            predecessors[target].append(offset)
    found: set[int] = set()
    pending = [offset for offset in predecessors[head] + predecessors[head - 2] if offset > head]
    while pending:
        offset = pending.pop()
        if offset > head and offset not in found:
            found.add(offset)
            pending += predecessors[offset]
    return found


def _jumps_out(instruction: dis.Instruction, head: int, inside: set[int]) -> bool:
    heads = (head, head - 2)  # It may have a prefix.
    return instruction.opname.startswith("JUMP") and instruction.argval not in (*inside, *heads)


def _actions(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """What it does to variables, such as ("LOAD", "x"). Some do two things, as STORE_FAST_LOAD_FAST does."""
    words = instruction.opname.split("_")
    if not any(word in _VARIABLES for word in words) or "CLEAR" in words:
        return
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    yield from zip((word for word in words if word in ("LOAD", "STORE", "DELETE")), names, strict=False)

"""Storing a function that a loop has made, such as the lambda of a new scheduler, without storing any code.

A checkpoint only names code that the script itself has, or one of a few functions that loaders and schedulers hold.
"""

import dis
import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from resumable.objects.control_flow import nested_code
from resumable.objects.known_code import KnownCode

_OF_LIBRARIES = re.compile(
    r"torch\.utils\.data\._utils\.collate:default_(collate|convert)"
    r"|torch\.optim\.swa_utils:SWALR\._\w+_anneal"
    r"|transformers\.optimization:_get_\w+_lambda"
    r"|resumable\.distributed\.signals:shield_worker"
)


def take_apart(function: Any, known: KnownCode) -> tuple[str, list[Any]] | None:
    """A name and the values from which `put_together` makes a `function` again, or None if the `known` code cannot."""
    if type(function) is functools.partial:
        return "partial", [function.func, function.args, function.keywords]
    if type(function) is not types.FunctionType:
        return None
    if _OF_LIBRARIES.fullmatch(name := f"{function.__module__}:{function.__qualname__}"):
        return name, []
    for name, code, outer, _ in _inner_functions(known):
        # Its copy would not share its variables with the code around it, so they must not change.
        if code is function.__code__ and _reassigned_in(outer).isdisjoint(code.co_freevars):
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            return name, [function.__defaults__, function.__kwdefaults__, *cells]
    return None


def put_together(name: str, values: list[Any], known: KnownCode) -> Any:
    """Make the function with this `name` and these `values` from the `known` code. None if that no longer has it."""
    if name == "partial":
        function, arguments, keywords = values
        return functools.partial(function, *arguments, **keywords)
    if _OF_LIBRARIES.fullmatch(name):
        module, _, path = name.partition(":")
        return functools.reduce(
            lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module)
        )
    defaults, keyword_defaults, *cells = values
    for its_name, code, _, namespace in _inner_functions(known):
        if its_name == name and len(code.co_freevars) == len(cells):
            function = types.FunctionType(code, namespace, None, defaults, tuple(map(types.CellType, cells)))
            function.__kwdefaults__ = keyword_defaults
            return function
    return None


def _inner_functions(known: KnownCode) -> Iterator[tuple[str, types.CodeType, types.CodeType, dict[str, Any]]]:
    """Each function that the user's code can make: its name, its code, the code around it, and its globals."""
    for top, namespace in known.users_code():
        for outer in nested_code(top):
            inner = [constant for constant in outer.co_consts if isinstance(constant, types.CodeType)]
            for code in inner:
                namesakes = [each for each in inner if each.co_name == code.co_name]
                yield f"{code.co_qualname} {namesakes.index(code)}", code, outer, namespace


def _reassigned_in(code: types.CodeType) -> set[str]:
    instructions = list(dis.get_instructions(code))
    loops = [range(each.argval, each.offset) for each in instructions if each.opname.startswith("JUMP_BACKWARD")]
    stores = [each for each in instructions if each.opname == "STORE_DEREF"]
    names = [each.argval for each in stores]
    return {
        each.argval for each in stores if names.count(each.argval) > 1 or any(each.offset in loop for loop in loops)
    }

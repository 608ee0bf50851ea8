"""The public interface as text: a line for each name, with its parameters' names, kinds and defaults.

After a change that is meant: python -m tests.support.interface
"""

import ast
import functools
import inspect
import textwrap
import typing
from pathlib import Path

import typer

import resumable as rs
import samplers
from resumable.tools.cli import app

SNAPSHOT = Path(__file__).parents[1] / "public_interface.txt"
PROTOCOLS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
MADE_BY_THE_LIBRARY = {"rs.Step", "rs.RunView", "rs.diff()", "rs.replay()"}  # Their constructors are not public.


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in ("resumable", "samplers")


@functools.cache
def public_things():
    """Each public name, and what it stands for. An attribute that only instances have stands for None."""
    things = {}
    _add("samplers", samplers, things)
    _add("rs", rs, things)
    for function in rs.diff, rs.replay:  # Their results' classes have no public names.
        result = typing.get_type_hints(function)["return"]
        (result,) = typing.get_args(result) or [result]
        _add(f"rs.{function.__name__}()", result, things)
    return things


def _add(name, thing, things):
    has_another_name = any(thing is known for known in things.values())
    things[name] = thing
    if inspect.ismodule(thing):
        for member in thing.__all__:
            _add(f"{name}.{member}", getattr(thing, member), things)
    elif inspect.isclass(thing) and not has_another_name:
        for member in _members(thing):
            things[f"{name}.{member}"] = getattr(thing, member, None)


def _members(owner):
    names = set()
    for base in filter(is_ours, owner.__mro__):
        names.update(vars(base), inspect.get_annotations(base))
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def parameters(name, thing):
    """What a user passes to it, or None if users do not call it."""
    if name in MADE_BY_THE_LIBRARY or name.rpartition(".")[2] in PROTOCOLS or not is_ours(thing):
        return None
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return None
    found = list(inspect.signature(thing).parameters.values())
    owner, _, member = name.rpartition(".")
    owner = public_things()[owner]
    takes_self = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, member))
    return found[1:] if takes_self else found


def _spelled(parameters):
    """As Python spells a signature, without annotations, and with the keys of typed **options written out."""
    plain = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            plain += [inspect.Parameter(key, parameter.KEYWORD_ONLY, default=...) for key in options.__annotations__]
        else:
            default = ... if inspect.isfunction(parameter.default) else parameter.default
            plain.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def _command_lines(app):
    for name, command in typer.main.get_command(app).commands.items():
        yield f"resumable {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for place, argument in enumerate(arguments, 1):
            yield f"resumable {name} argument {place}: {argument.name}" + ("..." if argument.nargs < 0 else "")
        for option in command.params:
            if option not in arguments:
                value = getattr(option.default, "value", option.default)  # Of an enum's member.
                default = "required" if option.required else f"default {value!r}"
                for spelling in [*option.opts, *option.secondary_opts]:
                    yield f"resumable {name} {spelling}: {default}"


def lines():
    found = list(_command_lines(app))
    for name, thing in public_things().items():
        passed = parameters(name, thing)
        found.append(name if passed is None else f"{name}: {_spelled(passed)}")
    for action in rs.argument_parser()._actions:
        found += [f"rs.argument_parser() {spelling}" for spelling in action.option_strings]
    return sorted(found)


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(lines()) + "\n", encoding="utf-8")

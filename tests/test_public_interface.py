"""What users may rely on, and the rules that keep the source readable."""

import ast
import collections
import doctest
import importlib
import inspect
import re
from pathlib import Path

import grimp
import pytest
import torch
from torch import nn

import resumable as rs
from tests.support import interface

ROOT = Path(__file__).parents[1]
PACKAGES = ["resumable", "samplers"]
SOURCES = sorted(path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def text_of(source):
    return (ROOT / source).read_text(encoding="utf-8")


def lines_of(path):
    return [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]


@pytest.fixture(scope="module")
def trees():
    return {source: ast.parse(text_of(source)) for source in SOURCES}


@pytest.fixture(scope="module")
def present():
    return interface.lines()


def assert_none(faults, heading):
    """Lists every fault, which a plain assert would cut short."""
    if faults:
        pytest.fail("\n".join([heading, *faults]), pytrace=False)


def test_the_interface_is_that_of_the_snapshot(present):
    stored = lines_of(interface.SNAPSHOT)
    changes = [f"- {line}" for line in stored if line not in present]
    changes += [f"+ {line}" for line in present if line not in stored]
    changes.sort(key=lambda change: change[2:])
    assert_none(changes, "The public interface has changed. If that is meant, run: python -m tests.support.interface")


def test_all_that_the_released_docs_show_still_exists(present):
    signatures = {name: signature for name, _, signature in (line.partition(": ") for line in present)}
    missing = []
    for line in lines_of(ROOT / "tests/stored/released_interface.txt"):
        name, _, parameters = line.partition(": ")
        if name not in signatures:
            missing.append(name)
            continue
        accepted = re.findall(r"(?:^\(|, )\**(\w+)", signatures[name])
        missing += [f"{name}({parameter}=)" for parameter in parameters.split() if parameter not in accepted]
    assert_none(missing, "The released docs show these, and they are gone:")


def test_dir_lists_the_public_names():
    assert [name for name in dir(rs) if not name.startswith("_")] == sorted(rs.__all__)
    assert {"Run", "Loader", "read", "optim"} <= set(dir(rs))


def test_every_error_has_a_kind(trees):
    faults = []
    for source, tree in trees.items():
        for node in ast.walk(tree):
            is_error = isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "ResumableError"
            if is_error and "kind" not in [keyword.arg for keyword in node.keywords]:
                faults.append(f"{source}:{node.lineno}")
    faults += [error.__name__ for error in rs.ResumableError.__subclasses__() if "kind" not in vars(error)]
    assert_none(faults, "These errors have no kind:")


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=False, cache_dir=None)
    assert len(graph.modules) == len(SOURCES)
    cycles = {}
    for module in sorted(graph.modules):
        for imported in graph.find_modules_directly_imported_by(module) & graph.find_downstream_modules(module):
            way_back = graph.find_shortest_chain(imported, module)
            cycles.setdefault(frozenset(way_back), " -> ".join([module, *way_back]))
    assert_none(sorted(cycles.values()), "These modules import each other:")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_members(owner):
    """Those that a class's body defines, and those that its methods set on self."""
    names = {node.name for node in owner.body if isinstance(node, FUNCTIONS)}
    for statement in owner.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            names.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and is_set(node))
    for node in ast.walk(owner):
        if isinstance(node, ast.Attribute) and is_set(node) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return set(filter(is_private, names))


def is_set(node):
    return isinstance(node.ctx, ast.Store)


def is_private_use(node):
    """Whether this is a private attribute of something other than self."""
    if not isinstance(node, ast.Attribute) or not is_private(node.attr):
        return False
    return ast.unparse(node.value) not in ("self", "cls", "super()", "type(self)")


def uses_of_private_members(statement):
    """A class may use its own members on another of its instances. Of `a._b._c`, only the first link counts."""
    own = private_members(statement) if isinstance(statement, ast.ClassDef) else set()
    for node in filter(is_private_use, ast.walk(statement)):
        may_be_own = node.attr in own and not isinstance(node.value, ast.Attribute)
        if not may_be_own and not is_private_use(node.value):
            yield node


def test_no_private_member_is_used_outside_its_class(trees):
    owners = collections.defaultdict(list)
    for tree in trees.values():
        for node in ast.walk(tree):
            for name in private_members(node) if isinstance(node, ast.ClassDef) else ():
                owners[name].append(node.name)
    # Without types, these cannot be told from members of ours that have the same name.
    torchs = {*dir(nn.Module()), *dir(torch.Tensor)}
    faults = []
    for source, tree in trees.items():
        for statement in tree.body:
            for node in uses_of_private_members(statement):
                if node.attr in owners and node.attr not in torchs:
                    faults.append(f"{source}:{node.lineno}: {ast.unparse(node)}, of {' or '.join(owners[node.attr])}")
    assert_none(faults, "These use another class's private member:")


def public_definitions(body):
    """Classes, functions and methods, but not the functions inside functions."""
    for node in body:
        if isinstance(node, ast.If):
            yield from public_definitions(node.body + node.orelse)
        elif isinstance(node, (ast.ClassDef, *FUNCTIONS)) and not node.name.startswith("_"):
            if not any(ast.unparse(each).endswith(("overload", ".setter")) for each in node.decorator_list):
                yield node
            if isinstance(node, ast.ClassDef):
                yield from public_definitions(node.body)


def test_every_public_class_and_function_has_a_docstring(trees):
    faults = []
    for source, tree in trees.items():
        bare = [node for node in public_definitions(tree.body) if not ast.get_docstring(node)]
        faults += [f"{source}:{node.lineno}: {node.name}" for node in bare]
    assert_none(faults, "These have no docstring:")


def documentation(name):
    """With that of the constructor that a class has, and of the methods that a method overrides."""
    things = interface.public_things()
    owner, _, member = name.rpartition(".")
    parts = [things[name]]
    if inspect.isclass(things[name]):
        maker = next(base for base in things[name].__mro__ if "__init__" in vars(base) or "__new__" in vars(base))
        parts += [maker, maker.__init__]
    elif inspect.isclass(things[owner]):
        parts += [getattr(base, member) for base in things[owner].__mro__ if hasattr(base, member)]
    return " ".join(part.__doc__ or "" for part in parts)


def test_what_users_call_names_each_of_its_arguments():
    faults = []
    for name, thing in interface.public_things().items():
        if passed := interface.parameters(name, thing):
            words = re.findall(r"\w+", documentation(name))
            unnamed = [parameter.name for parameter in passed if parameter.name not in words]
            if unnamed:
                faults.append(f"{name}: {', '.join(unnamed)}")
    assert_none(faults, "These docstrings do not name these arguments:")


def test_the_main_entry_points_have_an_example():
    names = ["rs.Run", "rs.Run.fit", "rs.Run.steps", "rs.Loader", "rs.read"]
    bare = [name for name in names if ">>>" not in documentation(name)]
    assert_none(bare, "These docstrings have no example:")


@pytest.mark.parametrize("source", [source for source in SOURCES if ">>> " in text_of(source)], ids=str)
def test_the_examples_in_docstrings(source, tmp_path, monkeypatch):
    module = importlib.import_module(".".join(source.with_suffix("").parts).removesuffix(".__init__"))
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    reports = []
    docstrings = doctest.DocTestFinder().find(module, globs={"rs": rs, "torch": torch, "nn": nn})
    assert any(docstring.examples for docstring in docstrings), "its examples are in no docstring that doctest finds"
    for docstring in docstrings:
        (tmp_path / docstring.name).mkdir()
        monkeypatch.chdir(tmp_path / docstring.name)
        runner.run(docstring, out=reports.append)
    assert_none(reports, "These examples fail:")

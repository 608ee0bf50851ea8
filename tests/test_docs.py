"""The documentation's examples, links and paths, and the README's example as a new user runs it."""

import os
import re
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest

import resumable as rs
from tests.support.cases import exhaustive

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES[1:])), ids=name_of)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    exec(compile(examples(page), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (file or page.name)).read_text(encoding="utf-8")
        prose = re.sub(r"(?ms)^```.*?^```", "", text)  # A comment in an example is no heading.
        headings = [
            re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", prose)
        ]
        assert not anchor or anchor in headings


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / file for file in re.findall(r"\]\(([^)#]+)", index.read_text(encoding="utf-8"))}
    assert listed == set(PAGES[1:]) - {index}


@pytest.mark.parametrize("name", ["README.md", "docs/internals.md", "docs/development.md"])
def test_the_paths_in_the_text_exist(name):
    paths = re.findall(r"`((?:resumable|samplers|tests)/[^`]*)`", (ROOT / name).read_text(encoding="utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_paths_in_the_file_tree_exist():
    text = (ROOT / "docs/internals.md").read_text(encoding="utf-8")
    (tree,) = re.findall(r"(?ms)^```text\n(resumable/\n.*?)^```", text)
    parts = []
    for indent, name in re.findall(r"(?m)^( *)(\S+)", tree):
        parts = [*parts[: len(indent) // 4], name]
        assert ROOT.joinpath(*parts).exists()


def test_the_listed_kinds_of_error_exist():
    text = (ROOT / "docs/reference/errors.md").read_text(encoding="utf-8")
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("resumable/**/*.py"))
    kinds = set(re.findall(r'kind ?= ?"(\w+)"', source))
    listed = set(re.findall(r"`([a-z_]+)`(?= \||, `)", text))
    assert listed
    assert listed <= kinds
    for name in re.findall(r"`rs\.(\w+)`", text):
        assert issubclass(getattr(rs, name), rs.ResumableError)


@pytest.mark.slow
@pytest.mark.parametrize("source", [exhaustive("wheel"), "git"])
def test_the_readme_example_runs_from_an_installed_package(tmp_path, source):
    def run(*command, **options):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout

    clone, site, home = tmp_path / "clone", tmp_path / "site", tmp_path / "home"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in "init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test":
            run("git", *command.split(), cwd=clone)
        package = f"git+{clone.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    assert {path.parent.name for path in site.glob("*/py.typed")} == {"resumable", "samplers"}
    assert not (site / "experiments").exists()

    home.mkdir()
    (home / "train.py").write_text(examples(PAGES[0]) + "print(rs.__file__)", encoding="utf-8")
    there = {"cwd": home, "env": {**os.environ, "PYTHONPATH": str(site)}}
    accuracy, digest, module = run(sys.executable, "train.py", **there).split()
    assert Path(module).is_relative_to(site)
    assert digest == rs.bundle.digest(OrderedDict(rs.read(home / "runs/first").weights()))
    assert float(accuracy) > 0.95
    for line in re.findall(r"(?m)^resumable ((?:status|export) .*)", PAGES[0].read_text(encoding="utf-8")):
        run(site / "bin" / "resumable", *line.split(), **there)
    assert (home / "model.safetensors").exists()

"""From what the user types to each cell's command and folder."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import resumable as rs
from resumable.storage.checked_json import seal, unseal
from resumable.tools.study import design
from resumable.tools.study.folder import Study, folder_name
from tests.support.command import invoke
from tests.support.errors import raises


def study(command, variants, path=Path("/study")):
    return Study(path=path, command=command, variants=variants, seeds=[7], threads=1)


def test_a_grid_has_every_combination_with_the_first_values_as_its_baseline():
    assert list(design.grid(["lr=1e-3, 010", "norm=no,a=b"]).items()) == [
        ("lr=1e-3 norm=no", {"lr": "1e-3", "norm": "no"}),
        ("lr=1e-3 norm=a=b", {"lr": "1e-3", "norm": "a=b"}),
        ("lr=010 norm=no", {"lr": "010", "norm": "no"}),
        ("lr=010 norm=a=b", {"lr": "010", "norm": "a=b"}),
    ]
    assert design.grid([]) == {"baseline": {}}
    assert design.parse_seeds("9, 1-3,0") == [9, 1, 2, 3, 0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_yaml_values_stay_as_they_were_typed(tmp_path, encoding, newline):
    text = "no:\n  lr: 1e-3\n  size: 010\n  norm: no\n"
    text += "groß: &big {size: 1_000, norm: ~}\n1.10: {<<: *big, norm: }\nagain:\n"
    (tmp_path / "v.yaml").write_text(text, encoding=encoding, newline=newline)
    assert list(design.read_variants(tmp_path / "v.yaml").items()) == [
        ("no", {"lr": "1e-3", "size": "010", "norm": "no"}),
        ("groß", {"lr": "1e-3", "size": "1_000", "norm": "~"}),
        ("1.10", {"lr": "1e-3", "size": "1_000", "norm": ""}),
        ("again", {"lr": "1e-3", "size": "010", "norm": "no"}),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a: {lr: 1}\na: {lr: 2}", ["repeated", "'a'"]),
        (b"a: {lr: 1, lr: 2}", ["repeated", "'lr'"]),
        (b"a:\n  lr: [1, 2]", ["variant_not_word", 2]),
        (b"- a", ["variants_not_mapping"]),
        (b"a: 3", ["variants_not_mapping", "'a'"]),
        (b"# nothing", ["no_variants"]),
        (b"a: {", ["variants_not_yaml"]),
        (b"a: &a {<<: *a}", ["variants_not_yaml"]),
        ("é: {lr: 1}".encode("cp1252"), ["variants_not_yaml", "UTF-8"]),
    ],
)
def test_a_bad_file_of_variants_is_refused(tmp_path, content, expected):
    (tmp_path / "v.yaml").write_bytes(content)
    with raises(*expected):
        design.read_variants(tmp_path / "v.yaml")


def test_a_command_is_filled_once_and_keeps_its_other_braces():
    command = ["x", "{out}/a", '{"opt": {"lr": {lr}}}', "{{lr}}", "{}", "{flag}", "", "--seed={seed}", "{text}"]
    variants = {"a": {"lr": "1e-3", "flag": "", "text": "{seed} $HOME; \\1"}}
    design.check(command, variants, None)
    (cell,) = study(command, variants).cells
    filled = ["/study/runs/a/seed-7/a", '{"opt": {"lr": 1e-3}}', "{lr}", "{}", "", "--seed=7", "{seed} $HOME; \\1"]
    assert cell.command == ["x", *filled]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--seeds 1 -- true {seed}", ["needs_placeholder", "{out}"]),
        ("--seeds 1 -- true {out}", ["needs_placeholder", "{seed}"]),
        ("--seeds 1 -- true {out} {seed} {lr}", ["unset_placeholder", "{lr}", "baseline"]),
        ("--seeds 1 --vary lr=1,2 -- true {out} {seed}", ["unused_name", "{lr}"]),
        ("--seeds 1 --vary seed=1,2 -- true {out} {seed}", ["bad_varied_name", "seed"]),
        ("--seeds 1 --vary lr -- true {out} {seed}", ["bad_vary", "--vary"]),
        ("--seeds 1 --vary lr=1,1 -- true {out} {seed} {lr}", ["repeated", "'1'"]),
        ("--seeds 1 --vary lr=1 --vary lr=2 -- true {out} {seed} {lr}", ["repeated", "'lr'"]),
        (
            "--seeds 1 --vary lr=1 --variants v.yaml -- true {out} {seed} {lr}",
            ["conflicting_options", "--vary", "--variants"],
        ),
        ("--seeds 1-3,2 -- true {out} {seed}", ["repeated", 2]),
        ("--seeds 3-1 -- true {out} {seed}", ["bad_seed_list", "3-1"]),
        ("--seeds one -- true {out} {seed}", ["bad_seed_list", "'one'"]),
        ("--seeds 1 -- no-such-program {out} {seed}", ["not_a_program", "no-such-program"]),
        ("--seeds 1 --gpus 1 -- true {out} {seed}", ["too_few_devices", "--gpus", 0]),
        ("--seeds 1 --fork absent-{seed} -- true {out} {seed}", ["no_run", "absent-1"]),
        ("--seeds 1 --fork-at 3 -- true {out} {seed}", ["conflicting_options", "--fork-at", "--fork"]),
        ("--seeds 1 --sbatch time=5 -- true {out} {seed}", ["conflicting_options", "--sbatch", "--slurm"]),
        ("--seeds 1 --slurm --sbatch ntasks=2 -- true {out} {seed}", ["reserved_sbatch_option", "ntasks"]),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, monkeypatch, words, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with raises(*expected):
        invoke("ablate", tmp_path / "study", *words.split())
    assert not (tmp_path / "study").exists()


@given(st.sets(st.text("aA./\\-_ é\0") | st.text(), max_size=10))
def test_names_neither_escape_nor_collide_as_folders(names):
    names |= {*map(folder_name, names), "a" * 300, "a" * 301}
    folders = {folder_name(name) for name in names}
    assert len(folders) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,99}", folder) for folder in folders)


def test_the_file_is_versioned_and_checked(tmp_path):
    (original := study(["x"], {"b": {"lr": "1"}, "a": {"lr": "2"}}, tmp_path)).write()
    assert Study.read(tmp_path) == original
    assert list(Study.read(tmp_path).variants) == ["b", "a"]
    content = (tmp_path / "study.json").read_bytes()

    (tmp_path / "study.json").write_bytes(content.replace(b'"2"', b'"3"'))
    with raises("damaged_study", "study.json"):
        invoke("report", tmp_path)
    (tmp_path / "study.json").write_bytes(seal(unseal(content) | {"format": 2}))
    for words in ["report", tmp_path], ["ablate", tmp_path, "--seeds=1", "--", "true", "{out}", "{seed}"]:
        with raises(rs.NewerFormat, 2):
            invoke(*words)

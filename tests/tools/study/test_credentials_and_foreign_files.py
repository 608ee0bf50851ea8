"""A study stores no credential, and neither it nor a report replaces a file that it did not write."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resumable.storage.secrets import HIDDEN
from resumable.tools.study import design, plots, results, secrets
from resumable.tools.study.folder import Cell, Study
from tests.support.command import finished, invoke
from tests.support.errors import raises, shows
from tests.support.ledgers import write_run
from tests.tools.study.cells import TINY, stored_bytes
from tests.tools.study.test_report import fill, report

SECRET = "dummy-5ecret-4711"
ROTATED = "dummy-r0tated-4712"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def typed(command, variants, fork=None):
    return Study(path=Path("study"), command=command.split(), variants=variants, seeds=[1], threads=1, fork=fork)


def launched_words():
    return [json.loads(line)["words"] for line in Path("launches").read_text().splitlines()]


DESIGNS = [
    lambda secret: typed(f"t --token {secret} --lr {{x}}", design.grid(["x=1,4"])),
    lambda secret: typed(f"env WANDB_API_KEY={secret} t {{x}}", design.grid(["x=1,4"])),
    lambda secret: typed("t --token {x} {lr}", design.grid([f"x={secret}", "lr=1,4"])),
    lambda secret: typed("t {token} {lr}", design.grid([f"token={secret}", "lr=1,4"])),
    lambda secret: typed("t {url}", design.grid([f"url=https://{secret}@h.invalid/a,https://{secret}@h.invalid/b"])),
    lambda secret: typed("t https://me:{x}@h.invalid/{lr}", {"a": {"x": secret, "lr": "1"}}),
    lambda secret: typed("t {flag} {x}", {"a": {"flag": "--password", "x": secret}, "b": {"flag": "-v", "x": "1"}}),
    lambda secret: typed("t {x}", design.grid(["x=1,4"]), fork=f"s3://{secret}@bucket/run-{{seed}}"),
]


@given(st.sampled_from(DESIGNS), st.from_regex(r"dummy-[A-Za-z0-9_.-]{3,20}[0-9]", fullmatch=True))
def test_a_credential_anywhere_in_a_design_is_hidden_and_still_reaches_the_cells(make, secret):
    study = make(secret)
    stored = secrets.hidden(study)
    assert "dummy" not in repr([stored, *(cell.run for cell in stored.cells)])
    assert stored == secrets.hidden(make(ROTATED)) == secrets.hidden(stored)
    assert len({repr(values) for values in stored.variants.values()}) == len(study.variants)
    for cell, original in zip(stored.cells, study.cells, strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(secrets.VARIABLE, secrets.environment(study)[secrets.VARIABLE])
            revealed = secrets.revealed(stored, cell.variant)
        assert (Cell(revealed, cell.variant, 1).command, revealed.fork) == (original.command, study.fork)


def test_a_design_without_credentials_is_stored_as_typed():
    study = typed("t --pad_token {x} --max_tokens {n} --sort-key={x}", design.grid(["x=<pad>,none", "n=1,2"]))
    assert secrets.hidden(study) == study and secrets.environment(study) == {}


def test_a_cell_is_never_run_with_a_placeholder_for_its_credential():
    with raises("missing_credentials"):
        secrets.revealed(secrets.hidden(DESIGNS[0](SECRET)), "x=1")


@pytest.mark.parametrize(
    ("option", "kind"),
    [
        (f"--vary=token={SECRET},{ROTATED}", "variants_differ_in_secret"),
        (f"--vary=token={SECRET},{SECRET}", "repeated"),
        ("--variants=broken.yaml", "variants_not_yaml"),
    ],
)
def test_a_refusal_quotes_no_credential(option, kind):
    Path("broken.yaml").write_text(f"a: {{token: {SECRET} ]")
    with raises(kind) as refusal:
        invoke("ablate", "study", "--seeds=1", option, "--", "true", "{out}", "{seed}", "{token}")
    assert "dummy" not in str(refusal.value) and not Path("study").exists()


@pytest.mark.slow
def test_a_study_goes_on_with_a_rotated_credential_and_stores_neither():
    Path("loud.py").write_text(f"import sys; print('got', *sys.argv[-2:][::-1]); exec(open({str(TINY[1])!r}).read())")

    def ablate(seeds, secret, *more):
        command = [sys.executable, "loud.py", "{out}", "{seed}", *more, "--token", secret]
        return finished("ablate", "study", "--seeds", seeds, "--", *command)

    outcomes = [ablate("1", SECRET), ablate("1,2", ROTATED), ablate("1,2", ROTATED, "--more")]
    assert [code for code, _ in outcomes] == [0, 0, 1] and shows(outcomes[2][1], "--more")
    assert launched_words() == [["--token", SECRET], ["--token", ROTATED]]
    assert Path("study/runs/baseline/seed-1.log").read_text() == "got (hidden) --token\n"
    assert b"dummy" not in stored_bytes("study") + f"{outcomes}{invoke('report', 'study').output}".encode()


@pytest.mark.slow
def test_a_study_that_was_stored_with_its_credentials_goes_on_in_the_same_folders():
    def axis(secret):
        return f"url=https://{secret}@h.invalid"

    command = [*map(str, TINY), "{url}"]
    old = Study(path=Path("study"), command=command, variants=design.grid([axis(SECRET)]), seeds=[1], threads=1)
    old.write()
    (first,) = old.cells
    write_run(first.run, [1.0], settings={"config.token": SECRET})
    first.note({"exit": 0})
    assert "dummy" not in invoke("report", "study").output

    assert finished("ablate", "study", "--seeds=1,2", "--vary", axis(ROTATED), "--", *command)[0] == 0
    assert launched_words() == [[f"https://{ROTATED}@h.invalid"]]
    study = Study.read(Path("study"))
    assert study.variants == {axis(HIDDEN): {"url": f"https://{HIDDEN}@h.invalid"}}
    assert [cell.run.parent for cell in study.cells] == [first.run.parent] * 2


def test_credentials_that_runs_have_stored_neither_show_nor_set_them_apart():
    for seed, secret in enumerate([SECRET, ROTATED]):
        write_run(Path(f"run{seed}"), [1.0], seed, cause=f"no {secret}", settings={"config.token": secret})
    assert len(report("run0", "run1")[0]) == 1
    for words in ["report", "run0", "run1", "--format=json"], ["diff", "run0", "run1"]:
        assert "dummy" not in invoke(*words).output


@pytest.mark.parametrize(
    "name",
    [
        "study.json",
        "study.json.draft",
        "runs/baseline/seed-1.json",
        "runs/baseline/seed-1.json.draft",
        "runs/baseline/seed-1.log",
        "runs/baseline/seed-1",
        "runs/baseline/seed-1/model.pt",
    ],
)
def test_a_study_refuses_to_write_to_a_foreign_file(name):
    foreign = Path("study", name)
    foreign.parent.mkdir(parents=True)
    foreign.write_text('{"mine": 1}')
    with raises("damaged_study" if name == "study.json" else "foreign_file"):
        invoke("ablate", "study", "--seeds=1", "--", "true", "{out}", "{seed}")
    assert foreign.read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_a_study_lives_beside_other_files_and_goes_on_after_damage_to_its_own():
    Path("study/runs").mkdir(parents=True)
    Path("study/runs/notes.txt").write_text("mine")
    words = ["ablate", "study", "--seeds=1", "--", *TINY]
    assert finished(*words)[0] == 0
    Path("study/study.json").unlink()
    assert finished(*words)[0] == 0 and len(launched_words()) == 1
    Path("study/runs/baseline/seed-1.json").write_bytes(b"\0" * 40)
    assert finished(*words)[0] == 0 and len(launched_words()) == 2
    assert Path("study/runs/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("option", "name"), [("--output", "report.md"), ("--plot", "plot.svg")])
def test_a_report_replaces_only_its_own_unedited_file(option, name):
    file = Path(name)
    write_run(Path("a"), [1.0])
    write_run(Path("b"), [2.0])
    invoke("report", "a", option, file)
    first = file.read_bytes()
    invoke("report", "b", option, file)
    assert file.read_bytes() != first

    for foreign in file.read_bytes() + b"My conclusion", b"mine":
        file.write_bytes(foreign)
        with raises("file_exists", "--force"):
            invoke("report", "a", option, file)
        assert file.read_bytes() == foreign
    invoke("report", "a", option, file, "--force")
    assert file.read_bytes() == first


def test_a_pruned_run_is_left_out_by_that_name():
    study = fill(Path("study"), {"a": [1, 2, 3]})
    cell = study.cells[2]
    shutil.rmtree(cell.run)
    write_run(cell.run, [9.0], 3, "pruned")
    cell.note({"exit": 1})
    (row,), notes = report("study")
    assert row["left_out"] == {"3": "pruned"} and "surviving runs" in notes
    assert plots.breaks(results.collect(["study"])[2]) == []


def test_a_damaged_run_is_left_out_and_named():
    study = fill(Path("study"), {"a": [1, 2, 3]})
    ledger = study.cells[0].run / "ledger/start-0001.jsonl"
    ledger.write_bytes(b"x" + ledger.read_bytes())
    (study.cells[1].run / "fork.json").write_text("{")
    (row,), _ = report("study")
    assert (row["left_out"], row["values"]) == ({"1": "damaged", "2": "damaged"}, {"3": 3})


def test_a_damaged_last_score_is_not_replaced_by_an_older_one():
    ledger = write_run(Path("run"), [5.0], closing={"valid/loss": math.pi}) / "ledger/start-0001.jsonl"
    ledger.write_bytes(ledger.read_bytes().replace(b'"closing"', b'"closinG"'))
    assert report("run")[0][0]["mean"] == math.pi

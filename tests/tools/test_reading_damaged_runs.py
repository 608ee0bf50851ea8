"""What is missing or damaged is never passed off as whole."""

import random
import shutil

import pytest

import resumable as rs
from resumable.history import ledger
from tests.support import toy
from tests.support.command import invoke
from tests.support.errors import raises


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A fork with two more starts, of which one has left a note."""
    folder = tmp_path_factory.mktemp("sound")
    toy.train_until(folder / "parent", 3)
    rs.fork(folder / "parent", folder / "run")
    toy.train_until(folder / "run", 8)
    toy.train(folder / "run", save_every=5)
    ledger.add_note(folder / "run", 2, "a note")
    return folder / "run"


def needed_files(run):
    found = [*run.glob("bundles/**/*"), *run.glob("ledger/*"), run / "fork.json"]
    return sorted(path for path in found if path.is_file())


def test_verify_finds_damage_to_every_file_that_a_run_depends_on(tmp_path, sound):
    shutil.copytree(sound, run := tmp_path / "run")
    assert invoke("verify", run).exit_code == 0
    for path in needed_files(run):
        data = path.read_bytes()
        path.write_bytes(data[:40] + bytes([data[40] ^ 1]) + data[41:])
        assert invoke("verify", run).exit_code == 1, path
        if path.name not in ("fork.json", "start-0002.note.json"):  # A run is whole without these.
            path.unlink()
            assert invoke("verify", run).exit_code == 1, path
        path.write_bytes(data)
    shutil.rmtree(run / "bundles")
    assert invoke("verify", run).exit_code == 1


@pytest.mark.parametrize("harm", ["manifest.json", "model.*", "."])
@pytest.mark.parametrize("which", ["last", "best"])
def test_a_reader_never_gets_other_weights_than_it_asked_for(tmp_path, sound, which, harm):
    shutil.copytree(sound, run := tmp_path / "run")
    view = rs.read(run)
    (folder,) = run.glob(f"bundles/step-{view.info(which)['step']:08d}-*")
    shutil.rmtree(folder) if harm == "." else next(folder.glob(harm)).unlink()
    for read in view.weights, view.digest, lambda which: invoke("export", run, tmp_path / "out", "--which", which):
        with raises(rs.DamagedBundle, which):
            read(which)
    with pytest.raises(rs.DamagedBundle):
        rs.fork(run, tmp_path / "fork", which)
    assert not (tmp_path / "out").exists() and view.weights(15)


def test_the_weights_that_a_break_left_are_missed_too(tmp_path):
    with toy.open_run(tmp_path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), save_every=2):
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update()
            if step.number == 3:
                break
    shutil.rmtree(next(tmp_path.glob("bundles/*-weights")))
    with pytest.raises(rs.DamagedBundle):
        rs.read(tmp_path).weights()
    assert invoke("verify", tmp_path).exit_code == 1


@pytest.mark.slow
def test_commands_that_read_tensors_give_a_result_or_an_error_on_any_damage(tmp_path, sound):
    for seed in range(25):
        draw = random.Random(seed)
        shutil.copytree(sound, run := tmp_path / f"run-{seed}")
        records = [path for path in needed_files(run) if path.suffix != ".safetensors"]
        for path in draw.sample(records, draw.randint(1, 3)):
            data = path.read_bytes()
            path.unlink()  # It may be a link.
            if cut := draw.choice([None, b"x" + data, data[: len(data) // 2], b"\n"]):
                path.write_bytes(cut)
        if seed % 5 == 0:
            shutil.rmtree(run / draw.choice(["ledger", "bundles"]))
        out = tmp_path / f"out-{seed}"
        for words in [
            ["verify", run],
            ["export", run, out, "--force"],
            ["export", run, out, "--force", "--average=2"],
            ["export", run, out, "--force", "--average=2", "--which=last"],
            ["export", run, tmp_path / "folder", "--hugging-face"],
            ["fork", run, tmp_path / f"fork-{seed}"],
            ["fork", run, tmp_path / f"best-{seed}", "--at=best"],
        ]:
            try:
                assert invoke(*words).output
            except rs.ResumableError as error:
                assert str(error)

"""What `init=` reads, and that a source which has changed is noticed."""

import argparse
import collections
import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import resumable as rs
from resumable.storage.bundle.manifest import Manifest
from tests.support import toy
from tests.support.errors import in_order, raises

DATA = rs.Loader(torch.arange(8.0).view(4, 2), batch_size=2)


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))


def weights(seed=0):
    torch.manual_seed(seed)
    return network().state_dict()


def train(path, init, epochs=1, stop_at=None, **run):
    job = {"train": DATA, "valid": None, "epochs": epochs, "stop_at": stop_at, "run": run}
    return toy.train(path, model=lambda: rs.Model(network, init=init), loss=lambda m, x: m(x).square().mean(), **job)


def load(init):
    """The weights that a model would start from, and the report."""
    built = rs.Model(network, init=init).build(is_first_start=True)
    return {name: read() for name, read in built.given.items()}, built.notes[0]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("wrap", "not_taken"),
    [
        (lambda w: {"model_state_dict": w, "optimizer_state_dict": {"state": {}}}, "optimizer_state_dict"),
        (lambda w: {"generator": w, "loss": torch.tensor(0.5)}, "loss"),
        (lambda w: {"model": {"state_dict": w, "version": 2}, "ema": weights(1)}, "ema, version"),
        (lambda w: {"model": w, "args": argparse.Namespace(out=Path("x"))}, "args"),
        (lambda w: {"state_dict": w, "best": np.float32(0.5), "history": np.arange(3)}, "best, history"),
        (lambda w: {"net": w, "counts": collections.defaultdict(list, a=[1])}, "counts"),
        (lambda w: {f"module._orig_mod.{name}": value for name, value in w.items()} | {"epoch": 1}, "epoch"),
    ],
)
def test_everyday_checkpoints(tmp_path, wrap, not_taken, is_zip):
    torch.save(wrap(weights()), tmp_path / "file.pt", _use_new_zipfile_serialization=is_zip)
    given, report = load(tmp_path / "file.pt")
    assert toy.same_bits(given, weights())
    assert report.endswith(f"Only the weights are taken, and not {not_taken}.")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (self.path,)


class CopiesAFile(MakesAFolder):
    def __reduce__(self):
        return shutil.copy, (__file__, self.path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_code_in_a_checkpoint_is_never_run(tmp_path, is_zip):
    file = tmp_path / "file.pt"
    allowed = torch.serialization.get_safe_globals()
    torch.save(
        {"model": weights(), "x": CopiesAFile(str(tmp_path / "made"))}, file, _use_new_zipfile_serialization=is_zip
    )
    assert toy.same_bits(load(file)[0], weights())
    torch.save(
        {"model": weights(), "x": MakesAFolder(str(tmp_path / "made"))}, file, _use_new_zipfile_serialization=is_zip
    )
    with raises("init_unreadable"):
        load(file)
    assert not (tmp_path / "made").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_one_of_several_state_dicts_is_chosen_by_key(tmp_path):
    torch.save({"student": weights(1), "teacher": weights(2)}, tmp_path / "pair.pt")
    with raises("init_ambiguous", "student", "teacher", "key="):
        load(tmp_path / "pair.pt")
    assert toy.same_bits(load(rs.Weights(tmp_path / "pair.pt", key="teacher"))[0], weights(2))


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_trainers_folder(tmp_path, name, is_sharded):
    save = safetensors.torch.save_file if name == "model.safetensors" else torch.save
    files = {key: f"{key[0]}-{name}" if is_sharded else name for key in weights()}
    for file in set(files.values()):
        save({key: value for key, value in weights().items() if files[key] == file}, tmp_path / file)
    if is_sharded:
        (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "optimizer.pt").touch()
    given, report = load(tmp_path)
    assert toy.same_bits(given, weights())
    assert report.endswith("and not optimizer.pt.")


def test_what_cannot_be_a_source_is_named(tmp_path):
    (tmp_path / "out/checkpoint-8").mkdir(parents=True)
    (tmp_path / "out/checkpoint-8/model.safetensors.index.json").write_text('{"weight_map": {"a": "../x"}}')
    torch.save(network(), tmp_path / "whole.pt")
    for source, expected in {
        "absent.pt": ["init_missing", "absent.pt"],
        "out": ["init_unknown_folder", "checkpoint-8"],
        "out/checkpoint-8": ["init_missing_shard", "../x"],
        "whole.pt": ["init_not_state_dict", "state_dict"],
    }.items():
        with raises(*expected):
            load(tmp_path / source)


@pytest.fixture(params=["run", "file.safetensors", "file.pt"])
def source(request, tmp_path):
    """A path, and a function that puts the weights of some version there."""
    path = tmp_path / request.param

    def make(version):
        if request.param == "run":
            train(path, None, epochs=version)
        else:
            (torch.save if path.suffix == ".pt" else safetensors.torch.save_file)(weights(version), path)

    make(1)
    return path, make


def test_a_changed_source_is_refused_until_it_is_named(tmp_path, source):
    path, make = source
    train(tmp_path / "unbroken", path, epochs=3)
    train(tmp_path / "second", path)
    make(2)
    for epochs in 1, 2:  # A finished run that is launched again, and one that goes on.
        with raises(rs.SettingsChanged, "model.init"):
            train(tmp_path / "second", path, epochs)
    train(tmp_path / "second", path, epochs=2, may_change=["init"])
    train(tmp_path / "second", path, epochs=3)
    assert toy.outcome(tmp_path / "second") == toy.outcome(tmp_path / "unbroken")


def test_a_source_may_be_copied_touched_and_deleted_and_is_still_remembered(tmp_path, source):
    path, make = source
    train(tmp_path / "second", path)
    copy = (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / f"copy-{path.name}")
    os.utime(copy, (0, 0))
    train(tmp_path / "second", copy, epochs=2)
    train(tmp_path / "second", tmp_path / "deleted", epochs=3)
    train(tmp_path / "second", None, epochs=4)
    make(2)
    with raises(rs.SettingsChanged, "model.init"):
        train(tmp_path / "second", path, epochs=5)


def test_another_choice_of_tensors_and_an_added_init_are_refused(tmp_path, source):
    path, _ = source
    train(tmp_path / "with", path)
    with raises(rs.SettingsChanged, in_order("exclude", "[]", "['1']")):
        train(tmp_path / "with", rs.Weights(path, exclude="1"))
    train(tmp_path / "without", None)
    with raises(rs.SettingsChanged, in_order("model.init", None)):
        train(tmp_path / "without", path)


def test_a_run_that_never_recorded_its_source_goes_on(tmp_path, source):
    path, make = source
    train(tmp_path / "second", path)
    for folder in tmp_path.glob("second/bundles/step-*"):
        manifest = Manifest.read(folder)
        info = {key: value for key, value in manifest.info.items() if key != "inits"}
        dataclasses.replace(manifest, info=info).write()
    make(2)
    train(tmp_path / "second", path, epochs=2)
    assert rs.read(tmp_path / "second").progress.epoch == 2


def test_an_unchanged_run_is_not_read_again(tmp_path, monkeypatch):
    train(tmp_path / "first", None)
    train(tmp_path / "second", tmp_path / "first")
    monkeypatch.setattr(rs.Weights, "open", lambda self: pytest.fail("The source was opened."))
    train(tmp_path / "second", tmp_path / "first", epochs=2)


def test_runs_with_different_sources_have_the_same_settings(tmp_path):
    for seed in "12":
        torch.save(weights(int(seed)), tmp_path / f"{seed}.pt")
        train(tmp_path / seed, tmp_path / f"{seed}.pt")
        train(tmp_path / seed, tmp_path / f"{seed}.pt", epochs=2)
    assert rs.diff(tmp_path / "1", tmp_path / "2").settings == {}

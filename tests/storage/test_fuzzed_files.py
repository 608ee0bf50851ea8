"""Whatever a run's files hold, reading them gives a result or one of our errors, in bounded time and memory.

Raw damage meets the checksums. Forgeries, whose checksums are right, meet the parsers behind them.
"""

import contextlib
import json
import os
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import resumable as rs
from resumable.history import ledger
from resumable.storage.checked_json import seal, unseal
from resumable.tools.cli.status import status
from resumable.tools.cli.verify import verify
from tests.support import toy

pytestmark = pytest.mark.filterwarnings("ignore")
many = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "50")))
WORDS = [
    "../../x",
    "/dev/zero",
    "O",
    "V8",
    "tensor",
    "ndarray",
    "npscalar",
    "sparse",
    "qint8",
    "stop",
    "step",
    "start",
    "",
]
odd_values = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 10**6, 10**12, 10**400, 0.5, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["$", "kind", "step"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound")
    train = toy.loader(toy.Sequences(poisoned={4}))
    toy.with_stops(toy.train, path, train=train, stop_at=5, max_steps=8, keep_last=3)
    assert len(rs.read(path).bundles) == 3
    state = {"w": torch.ones(2, 2), "a": np.ones(2), "n": np.int8(1), "s": torch.eye(2).to_sparse(), "t": (1, {2: {3}})}
    rs.bundle.save(path / "lone", state)
    return path


@contextlib.contextmanager
def copy_of(path):
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(shutil.copytree(path, Path(scratch, "run")))


def mangled(data, value):
    """With one place, at any depth, replaced or removed."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not keys or not data.draw(st.integers(0, 7)):
        return data.draw(odd_values)
    key = data.draw(st.sampled_from(keys))
    if data.draw(st.integers(0, 7)):
        value[key] = mangled(data, value[key])
    else:
        del value[key]
    return value


def resealed(data, line):
    record = mangled(data, unseal(line))
    return seal(record if isinstance(record, dict) and record else {"was": record})


def forge(folder, name, content):
    (folder / name).write_bytes(content)
    manifest = unseal((folder / "manifest.json").read_bytes())
    manifest["files"][name] = {"size": len(content), "xxh3": xxhash.xxh3_64_hexdigest(content)}
    (folder / "manifest.json").write_bytes(seal(manifest))


def read_everything(path):
    readers = [
        lambda view: view.history("train/loss"),
        lambda view: (view.tags, view.skips),
        lambda view: view.digest(),
    ]
    readers += [lambda view: view.weights("best"), lambda view: status(str(path)), lambda view: verify(str(path))]
    for reader in readers:
        with contextlib.suppress(rs.ResumableError, typer.Exit):
            reader(rs.read(path))


@pytest.mark.slow
@many
@given(st.data())
def test_raw_damage_never_changes_the_bits(sound, data):
    """Two damaged files leave one of the three checkpoints sound, so the run must always reach its end again."""
    expected = rs.read(sound).digest()
    with copy_of(sound) as path:
        files = sorted([*path.glob("bundles/*/*"), *path.glob("ledger/*")])
        for file in data.draw(st.lists(st.sampled_from(files), min_size=1, max_size=2)):
            content = file.read_bytes()
            start = data.draw(st.integers(0, len(content)))
            file.write_bytes(
                content[:start] + data.draw(st.binary()) + content[data.draw(st.integers(0, len(content))) :]
            )
        read_everything(path)
        toy.train(path, train=toy.loader(toy.Sequences(poisoned={4})), max_steps=8)
        assert rs.read(path).digest() == expected


@pytest.mark.slow
@many
@given(st.data())
def test_a_forged_ledger_or_manifest(sound, data):
    with copy_of(sound) as path:
        file = data.draw(st.sampled_from(sorted([*path.glob("bundles/*/manifest.json"), *path.glob("ledger/*")])))
        lines = file.read_bytes().splitlines(keepends=True) if file.suffix == ".jsonl" else [file.read_bytes()]
        number = data.draw(st.sampled_from([0, -1]) | st.integers(0, len(lines) - 1))
        lines[number] = resealed(data, lines[number])
        file.write_bytes(b"".join(lines))
        read_everything(path)


@many
@given(st.data())
def test_a_forged_bundle(sound, data):
    with copy_of(sound / "lone") as folder:
        file = data.draw(st.sampled_from(sorted(folder.glob("*.g0*"))))
        content = file.read_bytes()
        if file.suffix == ".json":
            forge(folder, file.name, json.dumps(mangled(data, json.loads(content))).encode())
        else:
            end = 8 + int.from_bytes(content[:8], "little")
            header = json.dumps(mangled(data, json.loads(content[8:end]))).encode()
            size = data.draw(st.sampled_from([len(header), 2**63, 0]))
            forge(folder, file.name, size.to_bytes(8, "little") + header + content[end:])
        with contextlib.suppress(rs.DamagedBundle):
            rs.bundle.load(folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"<f8"', '"O"'),
        ('"shape": [2, 2]', '"shape": [100000, 100000]'),
        ('"size": [2, 2]', '"size": [1, 1]'),
        ("[1, {", "[" * 10**5),
    ],
    ids=["pointers", "40 GB", "indices out of range", "deep"],
)
def test_a_bundle_cannot_reach_memory_that_is_not_its_own(sound, old, new):
    with copy_of(sound / "lone") as folder:
        text = (folder / "state.g0.json").read_text()
        assert old in text
        forge(folder, "state.g0.json", text.replace(old, new).encode())
        with pytest.raises(rs.DamagedBundle):
            rs.bundle.load(folder)


@pytest.mark.parametrize("name", ["manifest.json", "state.g0.json"])
@pytest.mark.parametrize("stand_in", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_what_is_not_a_file_is_not_read(sound, name, stand_in):
    with copy_of(sound / "lone") as folder:
        (folder / name).unlink()
        stand_in(folder / name)
        with pytest.raises(rs.DamagedBundle):
            rs.bundle.load(folder)


def test_a_ledger_with_a_huge_hole_is_read_in_bounded_memory(sound, monkeypatch):
    monkeypatch.setattr(ledger, "_LONGEST_LINE", 1 << 20)
    with copy_of(sound) as path:
        os.truncate(path / "ledger" / "start-0002.jsonl", 100 << 20)
        tracemalloc.start()
        steps = len(rs.read(path).history("train/loss")), rs.read(path).progress.step
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert steps == (8, 8) and peak < 10 << 20

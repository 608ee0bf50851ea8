"""Corpora on a real S3 server, behind a relay that delays each request and can cut connections."""

import contextlib
import gc
import os
import subprocess
import sys
import uuid
import weakref
from unittest import mock

import pytest
import s3fs

import resumable as rs
from experiments.benchmarks.relay import Relay
from resumable.data.forked_call import call_in_fork
from resumable.data.shards.formats.tar import Tar
from resumable.storage import retry
from tests.support import servers, sources, toy
from tests.support.corpora import file_bytes, number_of
from tests.support.errors import raises
from tests.support.launchers import ROOT
from tests.support.ranks import KILLED, attempt, die, rank

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def server():
    with servers.s3() as options:
        yield options


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server["endpoint_url"], seconds=0.01)) as relay:
        yield relay


@pytest.fixture
def options(server, relay, tmp_path):
    """For `rs.Shards`."""
    once = {"retries": {"total_max_attempts": 1}}
    storage = {**server, "endpoint_url": relay.url, "config_kwargs": once}
    return {"storage_options": storage, "cache": tmp_path / "cache"}


def upload(server, extension, sizes=sources.SHARD_SIZES, url=None, first=0):
    url = url or f"s3://runs/{uuid.uuid4()}/my corpus"
    for number, size in enumerate(sizes):
        s3fs.S3FileSystem(**server).pipe(
            f"{url}/{number}.{extension}", file_bytes(extension, range(first, first + size))
        )
        first += size
    return url


@pytest.mark.parametrize(
    ("extension", "names"),
    [("tar", "{0..2}"), ("jsonl", "*"), ("jsonl.zst", "[0-2]"), ("parquet", "*"), ("arrow", "*")],
)
def test_each_format_is_read_by_workers(server, options, extension, names):
    url = upload(server, extension, [5, 3, 6])
    shards = rs.Shards(f"{url}/{names}.{extension}", number_of, slice_bytes=100, **options)
    batches = rs.Loader(shards, batch_size=2, num_workers=2)
    assert sorted(number for batch in batches for number in batch.tolist()) == list(range(14))


def test_a_cut_connection_is_tried_again_and_a_dead_store_is_named(server, relay, options, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_PAUSES", [0.01] * 4)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    shards = rs.Shards(f"{upload(server, 'tar', [20, 6])}/*", number_of, **options)
    relay.cuts_left = 3
    assert shards[0] == 0 and not relay.cuts_left
    relay.cuts_left = 1000
    with raises("shard_unreadable", "1.tar", "storage_options"):
        shards[25]
    relay.cuts_left = 0
    assert list(shards) == list(range(26))


def test_a_forked_worker_leaves_its_parents_connections_alone(server, options):
    rs.Shards(f"{upload(server, 'tar', [3])}/*", **options)
    client = weakref.ref(s3fs.S3FileSystem(**options["storage_options"], use_listings_cache=False))
    assert client()._s3  # It is the one that has been used.
    assert call_in_fork(lambda: [gc.unfreeze(), gc.collect(), client() is not None][-1])


def test_a_forked_worker_leaves_the_scripts_own_client_alone(server):
    upload(server, "tar", [3])
    client = weakref.ref(s3fs.S3FileSystem(**server))  # Only fsspec's cache holds it.
    assert call_in_fork(lambda: [gc.unfreeze(), gc.collect(), client() is not None][-1])


def test_a_missing_or_replaced_object_is_noticed(server, options):
    url = upload(server, "tar", [3])
    with raises("no_such_shard", "1.tar"):
        rs.Shards(f"{url}/{{0..1}}.tar", **options)
    before = rs.Shards(f"{url}/0.tar", number_of, **options)
    upload(server, "tar", [3], url, first=5)
    with raises("shard_changed", "0.tar"):
        before[0]
    assert list(rs.Shards(f"{url}/0.tar", number_of, **options)) == [5, 6, 7]


def test_machines_share_an_index_in_the_store(server, options, tmp_path, monkeypatch):
    url = upload(server, "tar", [3, 2])
    rs.Shards(f"{url}/*.tar", index=f"{url}/index", **options)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    monkeypatch.setattr(Tar, "scan", lambda *_: 1 / 0)
    assert list(rs.Shards(f"{url}/*.tar", number_of, index=f"{url}/index", **options)) == list(range(5))


def packed(path, url, options, kill_after=None):
    def loader(done):
        corpus = rs.Shards(f"{url}/*", sources.documents, index=path.parent / "index", cache_bytes=2000, **options)
        return rs.Loader(rs.pack(corpus, 7), batch_size=1, collate_fn=sources.unpack_rows, num_workers=rank() % 2)

    def after(scores):
        if rs.read(path).progress.step >= (kill_after or 1000):
            die()

    valid = {"make_valid": lambda done: rs.Loader(sources.Numbers(), batch_size=26), "after_validation": after}
    sources.train(path, loader, {"engine": "elastic"}, micro_batches=3, save_every=1, validate_every=1, **valid)


@pytest.mark.exhaustive
def test_a_run_on_packed_parquet_is_killed_twice_and_changes_its_ranks(server, options, tmp_path):
    url = upload(server, "parquet")
    for ranks, kill_after in (2, 3), (3, 6):
        assert KILLED in attempt(ranks, packed, tmp_path / "killed", url, options, kill_after)
    for name in "killed", "unbroken":
        packed(tmp_path / name, url, options)
    assert [start["environment"]["ranks"] for start in rs.read(tmp_path / "killed").starts] == [2, 3, 1]
    assert toy.outcome(tmp_path / "killed") == toy.outcome(tmp_path / "unbroken")
    sources.assert_each_sample_once(tmp_path / "killed")


@pytest.mark.exhaustive
def test_the_pretraining_experiment(server, relay, tmp_path):
    relay.seconds = 0.03
    credentials = {"AWS_ACCESS_KEY_ID": server["key"], "AWS_SECRET_ACCESS_KEY": server["secret"]}
    environment = {**os.environ, **credentials, "AWS_ENDPOINT_URL": relay.url, "PYTHONPATH": str(ROOT)}
    script = [
        ROOT / "experiments/pretraining.py",
        f"--data=s3://runs/{uuid.uuid4()}",
        "--max-steps=120",
        "--save-every=10",
    ]
    command = [sys.executable, ROOT / "experiments/demo.py", "--ranks", "2", "3", "1", "--kill-at", "30", "70", "--"]
    job = subprocess.run(
        [*command, *script], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    assert "The same bits." in job.stdout
    (killed,) = map(rs.read, tmp_path.glob("runs/*/killed"))
    assert [start["environment"]["ranks"] for start in killed.starts] == [2, 3, 1]
    assert killed.progress.best_score < 3
    with mock.patch.dict(os.environ, environment):
        found = rs.reproduce(killed.path, [sys.executable, *script, "--out={out}", "--resume"])
    assert found.exact, found.message

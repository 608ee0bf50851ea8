"""Runs in a real S3 server."""

import asyncio
import itertools
import json
import os
import signal
import sys
import threading
import uuid

import pytest
import s3fs
import torch
from aiobotocore.client import AioBaseClient
from botocore.exceptions import EndpointConnectionError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resumable as rs
from resumable.lifecycle import stop_requests
from resumable.lifecycle.recovery import mirror
from resumable.storage import append_only_file, folder_lock, request_files, retry
from resumable.storage.bundle import writer
from resumable.storage.files import locate
from tests.recovery import jobs
from tests.support import protected, servers, toy
from tests.support.cases import exhaustive
from tests.support.constants import set_constant
from tests.support.errors import all_fail, raises
from tests.support.faults import Once, fail
from tests.support.launchers import running
from tests.support.ranks import EXITED_75, KILLED, attempt, die, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def options():
    with servers.s3() as storage_options:
        yield storage_options


@pytest.fixture
def url():
    return f"s3://runs/{uuid.uuid4()}/my run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    toy.train(path := tmp_path_factory.mktemp("unbroken"))
    return toy.outcome(path)


def train(url, options, run=None, **more):
    toy.train(url, run={"storage_options": options, **(run or {})}, **more)


def on_an_empty_machine(home, url, options, stop_at):
    os.chdir(home)
    os.environ.update(HOME=str(home), TMPDIR=str(home))
    set_constant(append_only_file, "_PIECE_BYTES", 2000)
    train(url, options, stop_at=stop_at, save_every=2)


def fail_once(url, act, victim, run):
    set_constant(mirror, "_SECONDS_IN_RESERVE", 1000)
    jobs.fitting(url, Once(16, act, victim), run=run, keep_best=0)


@pytest.mark.parametrize(("act", "victim"), [(die, 0), exhaustive(die, 1), exhaustive(fail, 1)])
def test_a_rescue_into_the_bucket(tmp_path, url, options, act, victim):
    in_bucket = {"storage_options": options}
    errors = attempt(2, fail_once, url, act, victim, in_bucket)
    assert rs.read(url, options).progress.step == 6, errors
    assert rs.read(url, options).bundles[-1].startswith("step-00000006")
    on_ranks(2, jobs.fitting, url, run=in_bucket, keep_best=0)
    on_ranks(2, jobs.fitting, tmp_path, keep_best=0)
    assert toy.outcome(locate(url, options)) == toy.outcome(tmp_path)


@pytest.mark.parametrize("ranks", [1, exhaustive(2)])
def test_a_new_machine_resumes_from_the_bucket_with_history_and_curves(tmp_path, url, options, ranks):
    for stop_at in 5, 13:
        assert [e.code for e in attempt(ranks, on_an_empty_machine, tmp_path, url, options, stop_at)] == [75] * ranks
        assert rs.read(url, options).status == "preempted"
    on_ranks(ranks, on_an_empty_machine, tmp_path, url, options, None)
    assert not list(tmp_path.iterdir())
    on_ranks(ranks, toy.train, tmp_path / "unbroken")
    assert toy.outcome(locate(url, options)) == toy.outcome(tmp_path / "unbroken")
    store = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    assert sorted({key.split("/")[-2] for key in store.find(f"{url}/bundles")}) == rs.read(url, options).bundles

    store.get(url, str(tmp_path / "copy"), recursive=True)
    assert toy.outcome(tmp_path / "copy") == toy.outcome(tmp_path / "unbroken")
    curves = EventAccumulator(str(tmp_path / "copy" / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(1, 19))


def die_at_request(url, options, number, kinds=("PutObject", "DeleteObject"), **more):
    requests, call = itertools.count(), AioBaseClient._make_api_call

    async def fatal(self, method, *args, **kwargs):
        if method in kinds and next(requests) == number:
            die()
        return await call(self, method, *args, **kwargs)

    AioBaseClient._make_api_call = fatal
    train(url, options, **more)


@pytest.mark.exhaustive
def test_a_kill_at_every_write(tmp_path, url, options):
    short = {"max_steps": 4, "save_every": 2, "keep_last": 1, "valid": None}
    toy.train(tmp_path, **short)
    expected = toy.outcome(tmp_path)
    for number in itertools.count():
        if attempt(1, die_at_request, f"{url}{number}", options, number, **short) != [KILLED]:
            break
        train(f"{url}{number}", options, **short)
        assert toy.outcome(locate(f"{url}{number}", options)) == expected, number
    assert number > 15


def heavy():
    model = toy.Net()
    model.register_buffer("ballast", torch.arange(3_000_000.0))
    return model


def test_a_kill_in_the_middle_of_an_upload(tmp_path, url, options):
    job = {"model": heavy, "max_steps": 6, "save_every": 2, "valid": None}
    in_parts = {**options, "default_block_size": 5 << 20}
    assert attempt(1, die_at_request, url, in_parts, 3, ["UploadPart"], **job) == [KILLED]
    train(url, in_parts, **job)
    toy.train(tmp_path, **job)
    assert rs.read(url, options).starts[-1]["progress"]["step"] == 2
    assert toy.outcome(locate(url, options)) == toy.outcome(tmp_path)


def test_a_damaged_object_falls_back(url, options, unbroken):
    with toy.preempted():
        train(url, options, stop_at=8)
    (path,) = locate(url, options).glob("bundles/step-00000008-*/model.*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    train(url, options)
    assert "DAMAGED" in rs.read(url, options).starts[-1]["notes"][0]
    assert toy.outcome(locate(url, options)) == unbroken


@pytest.mark.parametrize("moment", ["training", "committing"])
def test_an_old_writer_that_is_still_alive_is_fenced_out(url, options, unbroken, monkeypatch, moment):
    taken = threading.Event()

    def take_over():
        if not taken.is_set():
            taken.set()
            assert attempt(1, train, url, options, stop_at=5, keep_last=5)[0].code == 75

    def late_manifest(manifest, real=writer.Manifest.write):
        if manifest.info["step"] == 8:
            take_over()
        real(manifest)

    def before(run):
        if moment == "training" and run.progress.step == 7:
            take_over()

    if moment == "committing":
        monkeypatch.setattr(writer.Manifest, "write", late_manifest)
    with pytest.raises(rs.Fenced):
        train(url, options, save_every=4, keep_last=1, keep_best=0, before=before)
    monkeypatch.undo()
    assert rs.read(url, options).bundles == ["step-00000004-start-1", "step-00000005-start-2"]
    assert (locate(url, options) / "bundles/step-00000008-start-1").exists() == (moment == "committing")
    train(url, options)
    assert toy.outcome(locate(url, options)) == unbroken


def test_writers_that_claim_at_once_get_different_numbers(url, options, monkeypatch):
    monkeypatch.setattr(folder_lock, "_newest_claim", lambda run: 0)  # As if all had looked before any had written.
    leases = [folder_lock.acquire(locate(url, options), lambda: 1) for _ in range(3)]
    for lease in leases:
        lease.close()
    assert [lease.claim.number for lease in leases] == [1, 2, 3]


def test_a_launch_that_is_refused_does_not_take_over(url, options, unbroken):
    def before(run):
        if run.progress.step == 7:
            assert rs.read(url, options).status == "running"
            for mistake, kind in ({"resume": False}, "run_exists"), ({"seed": 2}, rs.SettingsChanged):
                all_fail(1, [kind], train, url, options, mistake)

    train(url, options, before=before)
    assert toy.outcome(locate(url, options)) == unbroken


def test_credentials_reach_no_file_and_no_log(url, options, capfd, monkeypatch):
    def leak(run):
        if run.progress.step == 3:
            raise ValueError(f"cannot use {options}")

    config = {"storage_options": options, "copy": options["secret"], "hf_token": "hf_x", "pad_token": "<pad>"}
    config["data"] = "https://me:hunter2@127.0.0.1/data?X-Amz-Signature=abc123"
    with pytest.raises(ValueError):
        train(url, options, {"config": config, "verbose": True}, before=leak, save_every=1)
    train(url, options, {"config": {**config, "hf_token": "hf_rotated"}, "verbose": True}, max_steps=4)
    with raises("unusable_folder") as wrong_key:
        train(url, {**options, "secret": "wrong-secret-key"})
    with raises("url_with_secret") as in_url:
        train(url.replace("//", f"//{options['key']}:{options['secret']}@"), options)
    stored = b"".join(path.read_bytes() for path in locate(url, options).rglob("*") if path.is_file())
    everything = stored + f"{capfd.readouterr()}{wrong_key.value}{in_url.value}".encode()
    assert b"<pad>" in stored and b"cannot use" in stored
    for secret in options["key"], options["secret"], "wrong-secret-key", "hf_x", "hunter2", "abc123":
        assert secret.encode() not in everything


def test_an_outage_is_ridden_out(url, options, unbroken, monkeypatch):
    down, call = [], AioBaseClient._make_api_call

    async def flaky(self, *args, **kwargs):
        if down:
            down.pop()
            raise EndpointConnectionError(endpoint_url=options["endpoint_url"])
        return await call(self, *args, **kwargs)

    monkeypatch.setattr(retry, "RETRY_PAUSES", (0.01,) * 20)
    monkeypatch.setattr(AioBaseClient, "_make_api_call", flaky)
    train(url, options, save_every=2, before=lambda run: run.progress.step in (3, 7, 11) and down.extend("xx"))
    assert not down and toy.outcome(locate(url, options)) == unbroken


def test_the_command_and_lone_bundles(tmp_path, url, options):
    train(url, options, max_steps=2)
    env = {"AWS_ENDPOINT_URL": options["endpoint_url"], "AWS_ACCESS_KEY_ID": options["key"]}
    env["AWS_SECRET_ACCESS_KEY"] = options["secret"]
    for words in ["verify", url], ["export", url, tmp_path / "weights"], ["status", url, "--json"]:
        with (
            (tmp_path / "out").open("w") as out,
            running(sys.executable, "-m", "resumable", *words, env=env, stdout=out) as job,
        ):
            assert job.wait() == 0
    assert json.loads((tmp_path / "out").read_text())["status"] == "completed"
    for value in 1, 2:
        rs.bundle.save(locate(f"{url}.bundle", options), {"w": torch.tensor([value])})
    assert rs.bundle.load(locate(f"{url}.bundle", options))["w"].tolist() == [2]


def test_forks_into_a_bucket_and_out_of_it(tmp_path, url, options, unbroken):
    toy.train_until(tmp_path / "parent", 4)
    rs.fork(tmp_path / "parent", url, storage_options=options)
    with toy.preempted():
        train(url, options, stop_at=9)
    rs.fork(url, tmp_path / "child", storage_options=options)
    toy.train(tmp_path / "child")
    assert toy.outcome(tmp_path / "child") == unbroken
    assert rs.diff(url, tmp_path / "child", storage_options=options).parts_at is None


def test_an_old_job_writes_nothing_into_a_prefix_that_was_emptied_and_used_again(url, options):
    store, new = s3fs.S3FileSystem(**options, skip_instance_cache=True, use_listings_cache=False), {}

    def relaunch(run):
        if run.progress.step == 3 and not new:
            store.rm(url, recursive=True)
            on_ranks(1, train, url, options, {"seed": 2}, max_steps=6)
            new.update(store.cat(store.find(url)))

    with pytest.raises(rs.Fenced):
        train(url, options, before=relaunch, max_steps=6)
    assert store.cat(store.find(url)) == new


def silence_at(step, is_silent):
    """Makes every request hang from this step on, for as long as the event is set."""
    call = AioBaseClient._make_api_call

    async def hanging(self, *args, **kwargs):
        while is_silent.is_set():
            await asyncio.sleep(0.05)
        return await call(self, *args, **kwargs)

    AioBaseClient._make_api_call = hanging
    set_constant(request_files, "_REMOTE_SECONDS", 0.05)
    set_constant(request_files, "_SILENT_AFTER", 0.2)
    return lambda run: run.progress.step == step and is_silent.set()


def through_a_silence(url, options):
    """The store answers again only when step 15 has been reached, with a save due after every step."""
    is_silent = threading.Event()
    begin = silence_at(2, is_silent)
    before = lambda run: is_silent.clear() if run.progress.step == 15 else begin(run)  # noqa: E731
    train(url, options, before=before, save_every=1, valid=None)


@pytest.mark.parametrize("ranks", [exhaustive(1), 2])
def test_a_silent_store_holds_up_no_step(tmp_path, url, options, ranks):
    on_ranks(ranks, through_a_silence, url, options, timeout=60)
    on_ranks(ranks, toy.train, tmp_path, valid=None)
    assert toy.outcome(locate(url, options)) == toy.outcome(tmp_path)


def signalled_in_a_silence(url, options):
    set_constant(stop_requests, "_PATIENCE_WITH_STORE", 2.0)
    begin = silence_at(8, threading.Event())

    def before(run):
        begin(run)
        if run.progress.step == 9 and run.rank == run.ranks - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    train(url, options, before=before, save_every=3)


def test_a_silent_store_holds_up_no_signal(tmp_path, url, options):
    assert attempt(2, signalled_in_a_silence, url, options, timeout=60) == [EXITED_75] * 2
    on_ranks(2, train, url, options)
    on_ranks(2, toy.train, tmp_path)
    assert rs.read(url, options).starts[-1]["progress"]["step"] in (3, 6)
    assert toy.outcome(locate(url, options)) == toy.outcome(tmp_path)


def test_a_protected_script_passes_its_stages_and_cuts_its_file(tmp_path, url, options):
    def script(path, rows):
        run = rs.protect(path, storage_options=options, keep_last=1, verbose=False)
        total = 0
        for number in run.loop(range(3)):
            total += number
        after_first = total
        with open(rows, "a") as file:
            for number in run.loop(range(3)):
                total += number
                print(total, file=file)
        return after_first, rows.read_text().split()

    protected.launch(script, url, tmp_path / "rows", act=protected.crash_at(5))
    protected.launch(script, url, tmp_path / "rows", act=protected.stop_at(5))
    assert protected.launch(script, url, tmp_path / "rows") == (3, ["3", "4", "6"])

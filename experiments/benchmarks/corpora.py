"""Reading corpora beside WebDataset, Hugging Face's streams and litdata: shuffled, with the same decoding and workers.

`store` needs an S3 server of your own on this machine, with a bucket that it may fill, as in
BENCH_URL=s3://bucket/scratch AWS_ENDPOINT_URL=http://127.0.0.1:8333 and the usual AWS_ variables for its keys.
"""

import contextlib
import functools
import io
import itertools
import os
import shutil
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.utils.data import DataLoader

import resumable as rs
from experiments.benchmarks.relay import Relay
from experiments.benchmarks.timing import SLOW_PEER, apart, beyond, in_turns, medians, peak_mb, show, timed
from samplers import Mixture

BATCH = 64
FILES = 16
SHUFFLE_BUFFER = 1000
LATENCY = 0.03
STEP_SECONDS = 0.05
# The number of records, and the bytes of each.
SIZES = {"small": (160_000, 300), "large": (6400, 100_000)}


def decode(record: dict[str, Any]) -> tuple[int, int]:
    """It touches every byte, and leaves little for the workers to send."""
    return int(np.frombuffer(record["bin"], np.uint32).max()), int(record["cls"])


def records(count: int, size: int, file: int) -> list[dict[str, bytes]]:
    noise = np.random.default_rng(file)
    return [{"bin": noise.bytes(size), "cls": b"%d" % (number % 10)} for number in range(count // FILES)]


def write_tars(folder: Path, count: int, size: int) -> list[str]:
    folder.mkdir(parents=True)
    for file in range(FILES):
        with tarfile.open(folder / f"{file:02d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, record in enumerate(records(count, size, file)):
                for field, data in record.items():
                    member = tarfile.TarInfo(f"{file}-{number}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return sorted(map(str, folder.glob("*.tar")))


def write_parquet(folder: Path, count: int, size: int) -> list[str]:
    folder.mkdir(parents=True)
    for file in range(FILES):
        table = pa.Table.from_pylist(records(count, size, file))
        pq.write_table(table, folder / f"{file:02d}.parquet", row_group_size=min(1000, 10_000_000 // size))
    return sorted(map(str, folder.glob("*.parquet")))


def go_through(batches: Iterable[Any], count: int) -> None:
    assert sum(len(batch[0]) for batch in batches) == count


def our_epoch(paths: Any, count: int, workers: int, scratch: Path) -> float:
    """With its index made, and an empty cache."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        began = time.perf_counter()
        shards = rs.Shards(paths, decode, index=scratch / "index", cache=cache)
        loader = rs.Loader(shards, batch_size=BATCH, num_workers=workers)
        go_through(loader, count)
        loader.close()
        return time.perf_counter() - began


def web_dataset_epoch(urls: list[str], count: int, workers: int) -> float:
    import webdataset

    pipeline = webdataset.WebDataset(urls, shardshuffle=FILES).shuffle(SHUFFLE_BUFFER).map(decode)
    return timed(go_through, DataLoader(pipeline, BATCH, num_workers=workers), count)


def hugging_face_epoch(files: list[str], count: int, workers: int, scratch: Path) -> float:
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # By default it sleeps for 5 s after each epoch.
    stream = datasets.IterableDataset.from_parquet(files, cache_dir=str(scratch))
    # So few files in each buffer that every worker has some.
    shuffled = stream.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER, max_buffer_input_shards=4)
    loader = DataLoader(shuffled, BATCH, num_workers=workers, collate_fn=decode_and_collate)
    return timed(go_through, loader, count)


def decode_and_collate(rows: list[dict[str, Any]]) -> Any:
    """For Hugging Face this is quicker than `map`."""
    return torch.utils.data.default_collate(list(map(decode, rows)))


def compare(title: str, paths: Any, count: int, scratch: Path, peers: dict[str, Callable[..., float]]) -> None:
    seconds = timed(lambda: rs.Shards(paths, index=scratch / "index"))
    show(f"{title}: making the index, once", {"resumable": seconds}, "s")
    for workers in 0, 2:
        contenders = {"resumable": functools.partial(our_epoch, paths, count, workers, scratch)}
        contenders |= {name: functools.partial(epoch, count=count, workers=workers) for name, epoch in peers.items()}
        show(f"{title}: an epoch with {workers} workers", medians(dict(contenders), 3, SLOW_PEER), "s")


def tars(scratch: Path) -> None:
    for name, (count, size) in SIZES.items():
        files = write_tars(scratch / name, count, size)
        peer = functools.partial(web_dataset_epoch, files)
        compare(f"{count:,} records of {size:,} bytes in tars", files, count, scratch, {"WebDataset": peer})


def parquet(scratch: Path) -> None:
    for name, (count, size) in SIZES.items():
        files = write_parquet(scratch / name, count, size)
        peer = functools.partial(hugging_face_epoch, files, scratch=scratch)
        compare(f"{count:,} records of {size:,} bytes in Parquet", files, count, scratch, {"Hugging Face": peer})


def write_litdata(folder: Path, count: int, size: int) -> None:
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=count // FILES)
    for number, record in enumerate(each for file in range(FILES) for each in records(count, size, file)):
        cache[number] = record
    cache.done()
    cache.merge()


def litdata_epoch(url: str, count: int, workers: int, scratch: Path) -> float:
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # The server has no TLS.
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        began = time.perf_counter()
        options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
        data = litdata.StreamingDataset(url, cache, shuffle=True, transform=decode, storage_options=options)
        go_through(litdata.StreamingDataLoader(data, batch_size=BATCH, num_workers=workers), count)
        return time.perf_counter() - began


def in_new_process(epoch: Callable[..., float], *arguments: Any, count: int, workers: int) -> float:
    """litdata's downloader must not have been started before a fork."""
    return apart(epoch, *arguments[:1], count, workers, *arguments[1:])[0]


@contextlib.contextmanager
def distant_store() -> Iterator[Any]:
    """Yields the store itself, for uploads. Any other client now goes through the relay."""
    import s3fs

    direct = os.environ["AWS_ENDPOINT_URL"]
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "LITDATA_DISABLE_VERSION_CHECK": "1"}
    with contextlib.closing(Relay(direct, LATENCY)) as relay:
        os.environ["AWS_ENDPOINT_URL"] = relay.url
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield s3fs.S3FileSystem(endpoint_url=direct)
        finally:
            os.environ["AWS_ENDPOINT_URL"] = direct


def store(scratch: Path) -> None:
    if "BENCH_URL" not in os.environ:
        return
    for name, (count, size) in SIZES.items():
        url = f"{os.environ['BENCH_URL']}/{scratch.name}/{name}"
        write_tars(scratch / name / "tars", count, size)
        write_parquet(scratch / name / "parquet", count, size)
        write_litdata(scratch / name / "litdata", count, size)
        with distant_store() as direct:
            direct.put(f"{scratch / name}/", url, recursive=True)
            rs.Shards(f"{url}/parquet/*", index=scratch / "index")
            signer = type(direct)(endpoint_url=os.environ["AWS_ENDPOINT_URL"])
            signed = [signer.sign(f"{url}/tars/{file:02d}.tar", expiration=3600) for file in range(FILES)]
            peers: dict[str, Callable[..., float]] = {
                "resumable, from Parquet": functools.partial(our_epoch, f"{url}/parquet/*", scratch=scratch),
                "litdata": functools.partial(in_new_process, litdata_epoch, f"{url}/litdata", scratch),
                "WebDataset": functools.partial(web_dataset_epoch, signed),
            }
            compare(f"{count:,} records of {size:,} bytes from S3", f"{url}/tars/*.tar", count, scratch, peers)
            if name == "large":
                show_waiting("tars from S3", f"{url}/tars/*.tar", scratch)
            direct.rm(url, recursive=True)


def train(path: Path, shards: Any, workers: int, seconds: float, **options: Any) -> tuple[float, list[float]]:
    """Returns the time from making the loader to the first batch, and that from each step's end to the next."""
    waits = []
    with rs.Run(path, resume=True, device="cpu", verbose=False) as run:
        run.prepare(nn.Linear(1, 1))
        ended = time.perf_counter()
        for step in run.steps(rs.Loader(shards(), batch_size=BATCH, num_workers=workers), **options):
            for _ in step:
                waits.append(time.perf_counter() - ended)
            time.sleep(seconds)
            ended = time.perf_counter()
    return waits[0], waits[1:]


def show_waiting(title: str, paths: Any, scratch: Path) -> None:
    """The time from one step's end to the next batch, less what a run on a list of numbers needs there."""

    def between_steps(data: Callable[[Path], Any], workers: int) -> float:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _, waits = train(Path(folder, "run"), lambda: data(Path(folder)), workers, STEP_SECONDS, max_steps=100)
        return 100 * statistics.mean(waits) / STEP_SECONDS

    def shards(folder: Path) -> Any:
        return rs.Shards(paths, decode, index=scratch / "index", cache=folder / "cache")

    contenders = {"shards": functools.partial(between_steps, shards, 2)}
    for workers in 2, 0:
        contenders[f"{workers} workers"] = functools.partial(between_steps, lambda _: range(100 * BATCH), workers)
    results = in_turns(contenders, 3)
    figures = {f"beyond a list with {name}": beyond(results, name)["shards"] for name in list(contenders)[1:]}
    show(f"Waiting for {title} with a 50 ms step and 2 workers", figures, "%")


def first_batch(files: list[str], scratch: Path, start: Path, steps: int) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        shutil.copytree(start, f"{folder}/run")
        shards = functools.partial(rs.Shards, files, decode, index=scratch / "index", cache=f"{folder}/cache")
        return train(Path(folder, "run"), shards, 0, 0, max_steps=steps + 1)[0]


def memory_of_an_epoch(files: list[str], scratch: str) -> float:
    before = peak_mb()
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        for _ in rs.Loader(rs.Shards(files, decode, index=f"{scratch}/index", cache=cache), batch_size=BATCH):
            pass
    return peak_mb() - before


def waiting(scratch: Path) -> None:
    count, size = SIZES["large"]
    for kind, write in ("tars", write_tars), ("Parquet", write_parquet):
        files = write(scratch / kind, count, size)
        shards = functools.partial(rs.Shards, files, decode, index=scratch / "index", cache=scratch / "cache")
        shards()
        show_waiting(kind, files, scratch)

        resumes: dict[str, Callable[[], float]] = {}
        for name, steps in ("at 90%", count // BATCH * 9 // 10), ("after the first step", 1):
            train(start := scratch / f"{kind} {name}", shards, 0, 0, max_steps=steps)
            resumes[name] = functools.partial(first_batch, files, scratch, start, steps)
        show(f"The first batch after a resume in {kind}, with an empty cache", medians(resumes, 7))

        peaks = {}
        for times in 1, 10:  # Links are other files to the cache and the index.
            (folder := scratch / f"{kind} times {times}").mkdir()
            for number, file in itertools.product(range(times), files):
                (folder / f"{number}-{Path(file).name}").symlink_to(Path(file).absolute())
            rs.Shards(f"{folder}/*", index=scratch / "index")
            peaks[f"{times * count * size / 1e9:.2f} GB"] = apart(memory_of_an_epoch, f"{folder}/*", scratch)[0]
        show(f"The memory that an epoch of {kind} adds", peaks, "MB")


def packing(scratch: Path) -> None:
    length = 2048
    lengths = np.random.default_rng(0).lognormal(6, 1.2, 1_000_000).astype(np.int64) + 1
    documents = range(len(lengths))
    for method in "best_fit", "concatenate":
        make = functools.partial(rs.pack, documents, length, method=method, lengths=lengths)
        seconds = statistics.median(in_turns({method: functools.partial(timed, make)}, 3)[method])
        fill = lengths.sum() / (len(make()) * length)
        show(f"Packing a million documents by {method}, to {fill:.3%} full", {"resumable": seconds}, "s")
    halves = np.split(lengths, 2)
    mix = functools.partial(Mixture, halves, [3, 1], lengths=[half.tolist() for half in halves])
    show("Mixture(lengths=) of a million samples", medians({"resumable": functools.partial(timed, mix)}, 3), "s")

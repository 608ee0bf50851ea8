"""Small corpora in every format, whose records know their own numbers."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from resumable.data.shards.formats.byte_ranges import zstd

COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}


def tar_bytes(members, format=tarfile.GNU_FORMAT):
    """Each member is a name and its bytes, or a `TarInfo` without any."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size = len(member[1])
            tar.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def row(number):
    return {"id": number, "text": "é" * (1 + number * 5 % 7)}


def file_bytes(extension, numbers):
    """A file with the records of these numbers. `extension` is such as "tar", "jsonl.zst" or "parquet"."""
    kind, _, compression = extension.lower().partition(".")
    rows = [row(number) for number in numbers]
    table = pa.Table.from_pylist(rows, pa.schema([("id", pa.int64()), ("text", pa.string())]))
    buffer = io.BytesIO()
    if kind == "tar":
        buffer.write(tar_bytes((f"a/{each['id']}.{key}", str(each[key]).encode()) for each in rows for key in each))
    elif kind == "jsonl":
        buffer.write("".join(json.dumps(each) + "\n" for each in rows).encode())
    elif kind == "json":
        buffer.write(json.dumps(rows, indent=2).encode())
    elif kind == "parquet":
        pq.write_table(table, buffer, row_group_size=3, write_page_checksum=True)
    elif kind == "feather":
        pyarrow.feather.write_feather(table, buffer, chunksize=3)
    else:
        with pa.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return COMPRESSORS.get(compression, bytes)(buffer.getvalue())


def write_corpus(folder, extension, sizes, first=0):
    """One file for each size. Returns a pattern for them."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        (folder / f"{number:02d}.{extension}").write_bytes(file_bytes(extension, range(first, first + size)))
        first += size
    return str(folder / f"*.{extension}")


def number_of(record):
    return int(record["id"])

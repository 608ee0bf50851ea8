"""Tar files, in which the members that share a stem make one record."""

import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
import xxhash

from resumable.data.shards.formats.base import LARGEST_RECORD, Record, Records, Shard, Table
from resumable.data.shards.formats.byte_ranges import ByteRangeFormat, RangeReader
from resumable.data.shards.source_file import BLOCK_BYTES
from resumable.errors import ResumableError

KEY_ENDS = ("first dot", "last dot")

_SHORT_NAMES = (".tgz", ".tzst", ".txz", ".tbz2")
_END_MARK = 2 * tarfile.BLOCKSIZE  # Zeros, which end an archive.
_LARGEST_HEADER = 1 << 20  # Of a long name, or of other extended fields.
_MOST_LINKS = 40  # In a row, as in Linux.
_MOST_VIEWS = 8  # A record may have that many parts such as "left" in 1.left.jpg, and still plainly be one.


class _Member(NamedTuple):
    name: str
    place: tuple[int, int, int] | None  # Its row of the index's ranges. None for a link.
    target: str = ""  # What a link points at.


class Tar(ByteRangeFormat):
    """A tar file, compressed or not. Members such as a/1.wav and a/1.txt make one record, wherever they are in it."""

    label = "tar"

    @staticmethod
    def matches(name: str) -> bool:
        """Take a `name` such as a.tar, a.tar.gz or a.tgz."""
        return ".tar." in f"{name}." or name.endswith(_SHORT_NAMES)

    def scan(self, part: int) -> tuple[list[Shard], Table]:
        """Find the records of the whole file, which is its only `part`."""
        with self.reading() as (contents, is_plain):
            members = list(self._members(contents))
        records = self._group(self._with_links_followed(members))
        fields: dict[str, int] = {}
        numbers = [fields.setdefault(field, len(fields)) for _, record in records for field in record]
        places = [member.place for _, record in records for member in record.values()]
        names = json.dumps([[key for key, _ in records], list(fields)]).encode()
        table: Table = {
            "ranges": np.array(places, dtype=np.uint64).reshape(-1, 3),
            "fields": np.array(numbers, dtype=np.uint32),
            "firsts": np.cumsum([0] + [len(record) for _, record in records]),
            "names": np.frombuffer(names, dtype=np.uint8),
        }
        return [self.shard_of(table["ranges"], len(records), is_plain, names + table["fields"].tobytes())], table

    def open(self, path: str, shard: Shard, table: Callable[[], Table]) -> Records:
        """Open a shard. `ShardFormat.open` describes the arguments."""
        return _TarRecords(RangeReader(self, path, shard), table())

    def _members(self, contents: IO[bytes]) -> Iterator[_Member]:
        """Yield the files and links of each archive in the file, as `cat` may have joined several."""
        has_more = True
        while has_more:
            try:
                with tarfile.TarFile(fileobj=contents, tarinfo=_BoundedHeader) as archive:
                    while info := archive.next():
                        if member := self._read_member(info, contents):
                            yield member
                    end = archive.offset
            except (tarfile.TarError, ValueError, RecursionError) as error:
                raise self.damaged(error) from error
            has_more = self._pass_end_mark(contents, end)

    def _read_member(self, info: tarfile.TarInfo, contents: IO[bytes]) -> _Member | None:
        if info.islnk():
            return _Member(info.name, None, info.linkname)
        if info.issym():
            return _Member(info.name, None, posixpath.join(posixpath.dirname(info.name), info.linkname))
        if info.issparse():
            raise self._bad_member(info.name, "is stored sparse. Make the tar again without --sparse")
        if not info.isfile():
            return None
        if info.size > LARGEST_RECORD:
            raise self.too_large(f"The member {info.name!r}")
        checksum = xxhash.xxh3_64()
        for done in range(0, info.size, BLOCK_BYTES):
            checksum.update(contents.read(min(BLOCK_BYTES, info.size - done)))
        if contents.tell() != info.offset_data + info.size:
            raise self.damaged(f"it ends inside the member {info.name!r}")
        return _Member(info.name, (info.offset_data, info.size, checksum.intdigest()))

    def _pass_end_mark(self, contents: IO[bytes], start: int) -> bool:
        """`tarfile` takes any bad header for the end. Check that it is one, and tell whether more follows."""
        contents.seek(start)
        end = start
        while (block := contents.read(tarfile.BLOCKSIZE)) and not block.strip(b"\0"):
            end += len(block)
        if end - start < _END_MARK:
            raise self.damaged(f"it has a bad header at byte {start:,}" if block else f"it is cut at byte {start:,}")
        # tar pads an archive to 10 KiB, or on request to a power of two.
        if end - start > _END_MARK + max(tarfile.RECORDSIZE, end & -end):
            raise self.damaged(f"it has {end - start:,} zeros from byte {start:,}, as an unfinished download does")
        if block:
            contents.seek(end)
        return bool(block)

    def _with_links_followed(self, members: list[_Member]) -> list[_Member]:
        """Also leaves out hidden files, such as macOS adds."""
        by_name = {posixpath.normpath(member.name): member for member in members}
        files = []
        for member in members:
            if posixpath.basename(member.name).startswith("."):
                continue
            found: _Member | None = member
            for _ in range(_MOST_LINKS):
                if found and not found.place:
                    found = by_name.get(posixpath.normpath(found.target))
                else:
                    break
            if not (found and found.place):
                raise self._bad_member(
                    member.name, "is a link to no file in the tar. Make the tar again with tar --dereference"
                )
            files.append(_Member(member.name, found.place))
        return files

    def _group(self, members: list[_Member]) -> list[tuple[str, dict[str, _Member]]]:
        """Return each record's key and its members by field, in the order of their first members."""
        records: list[tuple[str, dict[str, _Member]]] = []
        latest: dict[str, dict[str, _Member]] = {}
        for member in members:
            directory, slash, name = member.name.rpartition("/")
            splits_at_last = self.options.key_ends == "last dot" and "." in name
            stem, _, field = name.rpartition(".") if splits_at_last else name.partition(".")
            key = directory + slash + stem
            if key not in latest or field in latest[key]:  # A name that comes again begins another record.
                latest[key] = {}
                records.append((key, latest[key]))
            latest[key][field] = member
        if self.options.key_ends is None:
            for _, record in records:
                self._require_plainly_one(record)
        return records

    def _require_plainly_one(self, record: dict[str, _Member]) -> None:
        """1.left.jpg and 1.right.jpg are one record, but cat.1.jpg and cat.2.jpg may well be two."""
        middles = {field.rpartition(".")[0] for field in record}
        if len(middles) < 2 or "" in middles:
            return
        if len(middles) > _MOST_VIEWS or any(character.isdigit() for middle in middles for character in middle):
            first, *others = record.values()
            raise self._bad_member(
                first.name,
                f"may or may not be of one record with {others[-1].name!r}. If it is, write rs.Shards(..., "
                'key_ends="first dot"). If only the last extension tells a record\'s files apart, write "last dot"',
            )

    def _bad_member(self, name: str, cause: str) -> ResumableError:
        return ResumableError(f"The member {name!r} of {self.file.location} {cause}.", kind="bad_tar_member")


class _BoundedHeader(tarfile.TarInfo):
    """`tarfile` reads an extended header whole, whatever size that claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        extended = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
        if self.size < 0 or (self.type in extended and self.size > _LARGEST_HEADER):
            raise tarfile.ReadError(f"the header at byte {self.offset:,} claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _TarRecords:
    def __init__(self, reader: RangeReader, table: Table) -> None:
        self._reader = reader
        self._ranges = table["ranges"]
        self._fields = table["fields"]
        self._firsts = table["firsts"].tolist()
        self._keys, self._field_names = json.loads(table["names"].tobytes())

    def take(self, places: list[int]) -> list[Record]:
        rows_by_record = [range(self._firsts[place], self._firsts[place + 1]) for place in places]
        rows = np.array([row for each in rows_by_record for row in each])
        fields = zip(self._fields[rows].tolist(), self._reader.read(self._ranges[rows]), strict=True)
        records = []
        for place, own_rows in zip(places, rows_by_record, strict=True):
            record = {"key": self._keys[place]}
            for _ in own_rows:
                field, data = next(fields)
                record[self._field_names[field]] = data
            records.append(record)
        return records

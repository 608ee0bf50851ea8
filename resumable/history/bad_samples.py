"""The record of the samples that a run has left out because they could not be read.

Each time that a sample is left out of a micro-batch, its rank writes one small file. The name says all that a later
start needs, so one listing is enough to obey them all, and to count the samples. The file itself is for the user.

    bad-samples/<hash of the sample>-<hash of the micro-batch>-<place in it>.json
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash

from resumable.storage.checked_json import FORMAT, seal, unseal
from resumable.storage.files import copy_file, delete, list_names, read_bytes, write_atomically
from resumable.storage.folder_lock import Claim
from resumable.storage.retry import with_retries
from resumable.storage.secrets import Redactor

_FOLDER = "bad-samples"
_NAME = re.compile(r"(?P<sample>[0-9a-f]{16})-(?P<batch>[0-9a-f]{16})-(?P<place>\d{1,9})\.json")
_LONGEST_TEXT = 2000
_LARGEST_FILE = 1 << 20
_DAMAGED = {"data": None, "sample": None, "error": "Its record is damaged. It is left out all the same."}


class LeftOut:
    """What a run has left out so far. A `batch` is any text that names one micro-batch of the run.

    Args:
        names: What `stored_names` has given.
    """

    budget = 0

    def __init__(self, names: Iterable[str]) -> None:
        self._samples: set[str] = set()  # Those that the budget has been spent on, as far as this rank knows.
        self._by_batch: dict[str, set[tuple[int, str]]] = {}  # Each place that is left out, with its sample.
        for name in names:
            self._remember(name)

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been left out."""
        return not self._samples

    def left_out_of(self, batch: str, data: str, samples: Iterable[int | str]) -> frozenset[int]:
        """The places that are left out of a `batch` with these `samples` of the set `data`."""
        recorded = self._by_batch.get(_hash(batch))
        if not recorded:
            return frozenset()
        # After a change of the batch size or of the data, another sample may be in the place.
        present = {(place, _hash(data, sample)) for place, sample in enumerate(samples)}
        return frozenset(place for place, _ in recorded & present)

    def add(self, batch: str, place: int, data: str, sample: int | str, error: str) -> bool:
        """Refuse to leave out more, whatever the `batch`, `place`, `data`, `sample` and `error`."""
        return False

    def _remember(self, name: str) -> None:
        parts = _NAME.fullmatch(name)
        assert parts
        self._samples.add(parts["sample"])
        self._by_batch.setdefault(parts["batch"], set()).add((int(parts["place"]), parts["sample"]))


class BadSamples(LeftOut):
    """One rank's way to add to the record.

    Args:
        claim: The start's claim on the run's folder.
        names: What `stored_names` gave when the start began.
        budget: How many different samples the whole run may leave out.
        redactor: Hides the credentials that an error or a sample's name may hold.
        tell: Gets a sentence about each sample that the run had not left out before.
    """

    def __init__(
        self, claim: Claim, names: Iterable[str], budget: int, redactor: Redactor, tell: Callable[[str], None]
    ) -> None:
        super().__init__(names)
        self.budget = budget
        self._claim = claim
        self._redactor = redactor
        self._tell = tell

    def add(self, batch: str, place: int, data: str, sample: int | str, error: str) -> bool:
        """Write down durably that a sample is left out, unless the budget is spent.

        Args:
            batch: What it is left out of.
            place: Its place in that.
            data: The name of its data set.
            sample: Its index.
            error: Why.

        Returns:
            Whether it is left out.
        """
        sample_hash = _hash(data, sample)
        is_new = sample_hash not in self._samples
        if is_new:
            self._count_again()  # Another rank may have spent the budget, or have met this very sample.
            is_new = sample_hash not in self._samples
        if len(self._samples | {sample_hash}) > self.budget:
            return False

        path = self._claim.run / _FOLDER / f"{sample_hash}-{_hash(batch)}-{place}.json"
        error = self._redactor.text(error)[:_LONGEST_TEXT]
        shown = self._redactor.text(sample)[:_LONGEST_TEXT] if isinstance(sample, str) else sample
        record = seal({"format": FORMAT, "data": data, "sample": shown, "error": error, "batch": batch})
        with_retries(self._claim.require_intact)
        with_retries(lambda: write_atomically(path, record))
        if is_new:
            # Two ranks may have taken the last place at once. At least the later one sees that now, and gives way.
            self._count_again()
            if len(self._samples) > self.budget:
                with_retries(lambda: delete(path))
                self._samples.discard(sample_hash)
                return False
            spent = f"{len(self._samples):,} of max_bad_samples={self.budget}"
            self._tell(f"{error.rstrip('.')}. It is left out, which makes {spent}.")
        self._remember(path.name)
        return True

    def _count_again(self) -> None:
        names = with_retries(lambda: stored_names(self._claim.run))
        self._samples = {name.partition("-")[0] for name in names}


def stored_names(run: Path) -> list[str]:
    """Return the sorted names of the record's files.

    Args:
        run: The run's folder.
    """
    return sorted(filter(_NAME.fullmatch, list_names(run / _FOLDER)))


def read_bad_samples(run: Path) -> list[dict[str, Any]]:
    """Return the samples that a run has left out, as `RunView.bad_samples` describes them.

    Args:
        run: The run's folder.
    """
    names_by_sample = defaultdict(list)
    for name in stored_names(run):
        names_by_sample[name.partition("-")[0]].append(name)
    samples = []
    for names in names_by_sample.values():
        records = (_read_record(run / _FOLDER / name) for name in names)
        record = next(filter(None, records), _DAMAGED)
        samples.append({**{key: record.get(key) for key in _DAMAGED}, "times": len(names)})
    return sorted(samples, key=_in_order)


def copy_bad_samples(source: Path, run: Path) -> None:
    """Give a fork its parent's record, so that it leaves out the same when it repeats the parent's steps.

    Args:
        source: The parent's folder.
        run: The fork's. What an interrupted attempt has left there is replaced.
    """
    for name in stored_names(run):
        delete(run / _FOLDER / name)
    for name in stored_names(source):
        copy_file(source / _FOLDER / name, run / _FOLDER / name, may_link=True)


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        return unseal(read_bytes(path, _LARGEST_FILE))
    except FileNotFoundError:  # Its rank has given way since the listing.
        return None


def _in_order(entry: dict[str, Any]) -> tuple[str, int, str]:
    sample = entry["sample"]
    return str(entry["data"]), sample if isinstance(sample, int) else 0, str(sample)


def _hash(*parts: int | str) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())

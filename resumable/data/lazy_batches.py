"""Fingerprinting a batch that the script has yet to get, without changing it.

A lazy batch computes a value when that is first read. It may draw random numbers to do so, and keep the result. If a
save read it, the run's bits would depend on when it saved. So such a batch is read in a forked child.
"""

from collections.abc import Sequence
from typing import Any

from resumable.data.fingerprint import Fingerprint, fingerprint, fingerprint_unless_lazy
from resumable.data.forked_call import call_in_fork
from resumable.data.own_generators import OwnGenerators
from resumable.distributed.seeding import seed_host


def harmless_fingerprint(batch: Any) -> Fingerprint | None:
    """Like `harmless_fingerprints`, for one `batch`."""
    return harmless_fingerprints([batch])[0]


def harmless_fingerprints(batches: Sequence[Any]) -> list[Fingerprint | None]:
    """Fingerprint some batches, and run none of their own code in this process.

    Args:
        batches: What the collate function returned.

    Returns:
        A fingerprint for each. None for a lazy one that a child cannot read, as when its tensors are on a GPU.
    """
    found = list(map(fingerprint_unless_lazy, batches))
    if None not in found:
        return found
    pairs = list(zip(found, batches, strict=True))
    return call_in_fork(lambda: [known or _seeded_fingerprint(batch) for known, batch in pairs]) or found


def _seeded_fingerprint(batch: Any) -> Fingerprint:
    """In the child, fingerprint a lazy batch under fixed seeds, so that a save and a resume see the same values."""
    seed_host("fingerprint")
    OwnGenerators([("batch", batch)], patterns=(), lent={}).seed("fingerprint")
    return fingerprint(batch)

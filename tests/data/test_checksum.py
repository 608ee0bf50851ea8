"""The checksum of a step's data, and the sample that it gives away."""

from collections.abc import Mapping

import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from hypothesis import given

from resumable.data.checksum import Checksum, Place, changed_place, take_checksum
from resumable.distributed.metric_reduction import total
from resumable.history.ledger import Ledger
from tests.support import toy
from tests.support.ranks import on_ranks


def checksum(batches, size, ranks=1):
    shares = [Checksum() for _ in range(ranks)]
    for slot, batch in enumerate(batches):
        shares[slot % ranks].add(batch, slot, size)
    return take_checksum(total(*(share.terms() for share in shares)))


def places(slots, size):
    return [Place(slot, row) for slot in range(slots) for row in range(size)]


DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.complex128]


@given(st.data(), st.sampled_from(DTYPES), st.integers(1, 5), st.integers(1, 40), st.integers(1, 3))
def test_any_flipped_bit_gives_its_sample_away_however_the_ranks_share(data, dtype, slots, size, ranks):
    torch.manual_seed(size)
    batches = [{"x": (9 * torch.rand(size, 3, 2)).to(dtype), "y": [np.arange(size)]} for _ in range(slots)]
    before = checksum(batches, size)
    assert checksum(batches, size, ranks) == before

    place = data.draw(st.sampled_from(places(slots, size)))
    row = batches[place.slot]["x"][place.row].view(-1).view(torch.uint8)
    row[data.draw(st.integers(0, len(row) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert changed_place(before, checksum(batches, size, ranks), places(slots, size)) == place


def test_a_changed_text_is_named():
    before = checksum([(torch.ones(3), ["a", "b", "c\udc80"])], 3)
    now = checksum([(torch.ones(3), ["a", "B", "c\udc80"])], 3)
    assert changed_place(before, now, places(1, 3)) == Place(0, 1)


@pytest.mark.parametrize(
    "other",
    [
        [torch.tensor([9, 9, 3]), torch.zeros(5)],
        [torch.tensor([2, 1, 3]), torch.zeros(5)],
        [torch.tensor([1, 2, 3]), torch.ones(5)],
    ],
    ids=["two samples", "another order", "no one sample's"],
)
def test_no_sample_is_blamed_for_what_no_single_one_explains(other):
    before = checksum([[torch.tensor([1, 2, 3]), torch.zeros(5)]], 3)
    now = checksum([other], 3)
    assert now != before
    assert changed_place(before, now, places(1, 3)) is None


@given(st.sets(st.sampled_from(places(3, 9)), min_size=2))
def test_equal_changes_to_several_samples_blame_none(changed):
    labels = torch.zeros(3, 9, dtype=torch.int64)
    before = checksum(labels + 7, 9)
    for place in changed:
        labels[place] = 1
    assert changed_place(before, checksum(labels + 7, 9), places(3, 9)) is None


def test_a_huge_view_is_not_copied_and_a_lazy_mapping_is_not_read():
    class Lazy(Mapping):
        __len__ = __iter__ = __getitem__ = None

    mask = torch.ones(2, 1, 1, 1).expand(2, 8, 2**20, 2**20)  # 64 TB, if it were laid out.
    assert checksum([[mask, Lazy()]], 2) == checksum([[mask]], 2) is not None


@pytest.mark.parametrize("shape", [(4, 3, 224, 224), (100_000,), (1, 1_000_001)])
def test_a_replaced_sample_shows_in_a_batch_of_which_only_a_part_is_hashed(shape):
    images = torch.rand(shape, dtype=torch.float64)
    before = checksum([images], shape[0])
    images[-1] += 1
    assert checksum([images], shape[0]) != before


def test_what_cannot_be_read_cheaply_is_passed_over():
    odd = [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.empty(2, 0), object(), None, 1.5, [[]], {}]
    odd += [np.array(["a", None]), ["a", 1][1:]]
    assert checksum([odd], 2) is None
    assert checksum([torch.ones(2, 3, requires_grad=True).T.T], 2) == checksum([np.ones((2, 3), np.float32)], 2)


def test_the_script_can_still_resize_its_batch():
    batch = torch.ones(2)
    checksum([batch], 2)
    assert len(batch.resize_(1000)) == 1000


@pytest.mark.parametrize(("size", "named"), [(1024, Place(1, 1023)), (1025, None)])
def test_a_change_shows_in_a_batch_with_too_many_samples_to_tell_apart(size, named):
    labels = torch.zeros(2, size)
    before = checksum(labels, size)
    labels[1, -1] = 1
    assert checksum(labels, size) != before
    assert changed_place(before, checksum(labels, size), places(2, size)) == named


def test_the_checksum_stays_as_ledgers_have_stored_it():
    assert checksum([[torch.arange(6.0).view(2, 3), ["a", "b"]], torch.arange(2)], 2) == "c3e39e3daa246c65074c7c"


def checksums_of(path):
    return [record["data"] for record in Ledger(path).steps() if record["kind"] == "step"]


@pytest.mark.slow
def test_a_run_has_the_same_checksums_on_any_ranks_and_with_any_stops(tmp_path):
    toy.train(tmp_path / "one", epochs=1)
    on_ranks(2, toy.train, tmp_path / "two", epochs=1)
    toy.with_stops(toy.train, tmp_path / "stopped", stop_at="every step", epochs=1, train=toy.loader(num_workers=1))
    assert checksums_of(tmp_path / "one") == checksums_of(tmp_path / "two") == checksums_of(tmp_path / "stopped")
    assert len(set(checksums_of(tmp_path / "one"))) == 6

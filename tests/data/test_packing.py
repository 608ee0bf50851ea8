"""Packed rows hold every token once, and a model sees each document as it would alone."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import resumable as rs
from resumable.data.packing.plan import METHODS
from tests.support.corpora import number_of, write_corpus
from tests.support.errors import raises

all_lengths = st.lists(st.integers(0, 40), min_size=1, max_size=60)


def documents_of(lengths):
    return [[100 * number + place + 1 for place in range(length)] for number, length in enumerate(lengths)]


def pieces_of(row):
    starts = (row["position_ids"] == 0).nonzero().flatten()
    return [piece.tolist() for piece in row["input_ids"].tensor_split(starts[1:]) if piece[0]]


@given(all_lengths, st.integers(1, 24), st.sampled_from(list(METHODS)))
def test_every_token_is_in_one_row(lengths, length, method):
    documents = documents_of(lengths)
    rows = list(rs.pack(documents, length, method=method))
    pieces = [piece for row in rows for piece in pieces_of(row)]
    assert sorted(token for piece in pieces for token in piece) == [token for each in documents for token in each]
    assert all(piece == list(range(piece[0], piece[0] + len(piece))) for piece in pieces)
    for row in rows:
        is_ignored = (row["position_ids"] == 0) | (row["input_ids"] == 0)
        assert torch.equal(row["labels"], row["input_ids"].masked_fill(is_ignored, -100)) and len(is_ignored) == length
    if method == "concatenate":
        assert len(rows) == -(-sum(lengths) // length)
    else:
        assert len(pieces) == sum(-(-each // length) for each in lengths)


@given(all_lengths, st.integers(1, 24))
def test_best_fit_fills_rows_as_placing_one_document_at_a_time_would(lengths, length):
    rooms = [0] * sum(each // length for each in lengths)
    for size in sorted((each % length for each in lengths if each % length), reverse=True):
        room = min((room for room in rooms if room >= size), default=length)
        if room < length:
            rooms.remove(room)
        rooms.append(room - size)
    rows = rs.pack(documents_of(lengths), length)
    assert sorted(int((row["input_ids"] == 0).sum()) for row in rows) == sorted(rooms)


def test_a_documents_own_labels_are_kept():
    (row,) = rs.pack([{"input_ids": np.array([5, 6, 7], np.uint16), "labels": torch.tensor([5, -100, 7])}], 4, pad_id=9)
    assert (row["input_ids"].tolist(), row["labels"].tolist()) == ([5, 6, 7, 9], [-100, -100, 7, -100])


def test_padding_and_missing_documents_are_left_out():
    (row,) = rs.pack([{"input_ids": [9, 5, 6], "attention_mask": [0, 1, 1]}, None], 3)
    assert row["labels"].tolist() == [-100, 6, -100]


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_transformers_gives_each_document_the_loss_that_it_has_alone(attention):
    import transformers

    documents = [[int(token) % 50 for token in each] for each in documents_of([7, 3, 5, 2, 4])]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=1.0, attn_implementation=attention, **sizes)
    model = transformers.LlamaForCausalLM(config).double()
    (batch,) = rs.Loader(rs.pack(documents, 12), batch_size=2)
    alone = sum(model(ids := torch.tensor([each]), labels=ids).loss * (len(each) - 1) for each in documents)
    assert model(**batch).loss.item() == pytest.approx(alone.item() / (21 - 5), rel=1e-5)

    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    (batch,) = rs.Loader(rs.pack(documents, 21), batch_size=1)
    for name, theirs in collator([{"input_ids": each} for each in sorted(documents, key=len, reverse=True)]).items():
        assert repr(batch[name]) == repr(theirs), name


def test_a_long_document_in_shards_is_tokenized_once_for_all_its_rows(tmp_path):
    calls = collections.Counter()

    def tokenize(record):
        calls[record["id"]] += 1
        return list(range(1, 101))

    rows = rs.pack(rs.Shards(write_corpus(tmp_path, "jsonl", [2]), tokenize, length=lambda record: 100), 4)
    assert sum(int((batch["input_ids"] > 0).sum()) for batch in rs.Loader(rows, batch_size=2)) == 200
    assert calls == {0: 1, 1: 1}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: rs.pack(["text"], 4), ["not_tokens", "text"]),
        (lambda: rs.pack([[[1], [2, 3]]], 4), ["not_tokens"]),
        (lambda: rs.Shards(None), ["no_shards", "None"]),
        (lambda: rs.pack([[1]], 4, lengths=[2])[0], ["wrong_length", 1, 2]),
        (lambda: rs.pack([[1]], 4, lengths=[0.5]), ["bad_packing", "lengths"]),
        (lambda: rs.pack(iter([[1]]), 4), ["bad_packing", "rs.Shards"]),
        (lambda: rs.pack([[1]], 4, method="first"), ["bad_packing", "best_fit"]),
        (lambda: rs.ShardMixture([[1]], [1]), ["not_shards", "samplers.Mixture"]),
    ],
)
def test_mistakes_are_named(make, expected):
    with raises(*expected):
        make()


def test_a_mixture_of_shards_keeps_its_proportions_and_draws_without_replacement(tmp_path):
    large = rs.Shards(write_corpus(tmp_path / "large", "jsonl", [30, 0, 50] * 5), number_of)
    small = rs.Shards(write_corpus(tmp_path / "small", "jsonl", [7, 3], first=1000), number_of)
    mixture, drawn = rs.ShardMixture([large, small], [4, 1], size=250), collections.Counter()
    for epoch in range(2):
        mixture.set_epoch(epoch)
        drawn.update(mixture)
        for shard, count in enumerate(mixture.counts):
            assert abs(sum(number >= 1000 for number in mixture.samples(shard, list(range(count)))) - count / 5) <= 1
    assert drawn == {**dict.fromkeys(range(400), 1), **dict.fromkeys(range(1000, 1010), 10)}


def test_a_mixture_of_shards_keeps_a_budget_in_every_epoch(tmp_path):
    def length(record):
        return len(record["text"])

    corpora = [rs.Shards(write_corpus(tmp_path / name, "jsonl", [9, 8]), length, length=length) for name in "ab"]
    mixture = rs.ShardMixture(corpora, [1, 3])
    loader = rs.Loader(mixture, mixture.sampler(max_tokens=10))
    loader.tell_epoch(3)
    assert max(int(batch.max()) * len(batch) for batch in loader) <= 10

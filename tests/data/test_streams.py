"""Streams, beyond what every source is tested for."""

import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

import resumable as rs
from resumable.data import waiting
from tests.support import sources, toy
from tests.support.errors import raises
from tests.support.ranks import attempt, on_ranks
from tests.support.sources import Plain, Stateful


def resume_after(path, step, dataset, **options):
    with toy.preempted():
        sources.train(path, lambda done: rs.Loader(dataset(), batch_size=2, **options), stop_at=step)
    sources.train(path, lambda done: rs.Loader(dataset(), batch_size=2, **options), epochs=1)


@pytest.mark.parametrize(("base", "reads_again"), [(Stateful, False), (sources.Forgetful, True)])
def test_a_state_is_used_only_if_it_is_complete(tmp_path, base, reads_again):
    places = []

    class Watched(base):
        def __iter__(self):
            places.append(self.done)
            return super().__iter__()

    resume_after(tmp_path, 3, Watched)
    assert (places[1] == 0) == reads_again
    sources.assert_each_sample_once(tmp_path, epochs=1)


@pytest.mark.slow
def test_a_hugging_face_stream_without_a_buffer_goes_straight_to_its_place(tmp_path, files):
    read = []
    resume_after(
        tmp_path,
        5,
        lambda: read.clear() or sources.hugging_face(files, lambda s: s.map(lambda r: read.append(r["id"]) or r)),
    )
    assert min(read[:6]) >= 20


def test_a_long_way_back_shows_its_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(waiting, "_SILENT_SECONDS", 0)
    resume_after(tmp_path, 3, Plain)
    assert "Reading the stream up to its place: 0 of 6" in capsys.readouterr().err


class FromEntropy(data.IterableDataset):
    def __iter__(self):
        return map(sources.sample, np.random.default_rng().permutation(26))


@pytest.mark.parametrize(
    "make",
    [
        lambda files: FromEntropy(),
        pytest.param(
            lambda files: sources.hugging_face(files, lambda stream: stream.shuffle()), marks=pytest.mark.slow
        ),
    ],
)
def test_a_stream_that_cannot_be_repeated_is_refused_before_the_first_step(tmp_path, files, make):
    with raises("unrepeatable_stream", "seed"):
        sources.train(tmp_path, lambda done: rs.Loader(make(files), batch_size=2))


def test_a_clock_reading_beside_the_data_does_no_harm(tmp_path):
    def collate(samples):
        return {**data.default_collate(samples), "loaded_at": time.perf_counter()}

    sources.train(tmp_path, lambda done: rs.Loader(Plain(), batch_size=2, collate_fn=collate, num_workers=2))
    sources.assert_each_sample_once(tmp_path)


def test_other_data_is_noticed_at_a_resume(tmp_path):
    with toy.preempted():
        sources.train(tmp_path, lambda done: rs.Loader(sources.generate, batch_size=2), stop_at=2)
    with raises(rs.SettingsChanged, "data"):
        sources.train(tmp_path, lambda done: rs.Loader(Plain(), batch_size=2))


def test_an_error_saves_the_finished_steps_and_their_place(tmp_path):
    def generate(fails):
        for number in range(26):
            yield sources.sample(number + 0 // (number != 14 or not fails))

    with raises(rs.SampleError, "ZeroDivisionError"):
        sources.train(tmp_path / "failed", lambda done: rs.Loader(generate(True), batch_size=2), epochs=1)
    assert rs.read(tmp_path / "failed").progress.step == 3
    for name in "failed", "unbroken":
        sources.train(tmp_path / name, lambda done: rs.Loader(generate(False), batch_size=2), epochs=1)
    assert toy.outcome(tmp_path / "failed") == toy.outcome(tmp_path / "unbroken")


def test_a_generator_cannot_give_a_second_epoch(tmp_path):
    with raises("empty_stream", "epoch 2", "function"):
        sources.train(tmp_path, lambda done: rs.Loader(sources.generate(), batch_size=2))


def test_workers_do_not_augment_alike():
    class Noise(data.IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(4))

    assert len(set(torch.cat(list(rs.Loader(Noise(), batch_size=2, num_workers=2))).tolist())) == 8


def split_in_init(worker):
    info = data.get_worker_info()
    info.dataset.numbers = info.dataset.numbers[info.id :: info.num_workers]


class Numbered(data.IterableDataset):
    numbers = range(26)

    def __iter__(self):
        return map(sources.sample, self.numbers)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"multiprocessing_context": "spawn"}, marks=pytest.mark.exhaustive)]
)
def test_workers_that_worker_init_fn_tells_apart_are_all_used(tmp_path, options):
    resume_after(tmp_path, 2, Numbered, num_workers=3, worker_init_fn=split_in_init, **options)
    sources.assert_each_sample_once(tmp_path, epochs=1)
    assert sources.steps_of(tmp_path)[2] == [7, 8, 10, 11]


def library_streams(path, files):
    import webdataset

    def by_hand(stream):
        return stream.shard(2, torch.distributed.get_rank())

    streams = {
        "files": lambda: sources.hugging_face(files),
        "stream": lambda: sources.hugging_face(files, by_hand),
        "run": lambda: sources.hugging_face(files, lambda stream: stream.take(26)),
        "files of tars": lambda: sources.web_dataset(files),
        "stream of tars": lambda: sources.web_dataset(files, nodesplitter=webdataset.split_by_node),
    }
    for name, make in streams.items():
        sources.train(path / name, lambda done, make=make: data.DataLoader(make(), 2))
    return list(streams)


@pytest.mark.slow
def test_a_librarys_stream_is_shared_out_once(tmp_path, files):
    for name in on_ranks(2, library_streams, tmp_path, files)[0]:
        sources.assert_each_sample_once(tmp_path / name)
        assert rs.read(tmp_path / name).starts[0]["layout"]["shared_by"] == name.split()[0]


def test_resampled_batches_of_webdataset_resume(tmp_path, files):
    import webdataset

    def loader(done):
        stream = webdataset.WebDataset(f"{files}/tar/{{00..05}}.tar", resampled=True, shardshuffle=False)
        batches = stream.shuffle(4).map(sources.decode).batched(2, data.default_collate)
        return webdataset.WebLoader(batches, batch_size=None).with_epoch(4)

    sources.train(tmp_path / "unbroken", loader)
    toy.with_stops(sources.train, tmp_path / "stopped", loader, stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert rs.read(tmp_path / "stopped").progress.samples == 16


def on_a_stream(path, files, name, stop_at=None, **options):
    sources.train(path, lambda done: sources.SOURCES[name](files, 0), stop_at=stop_at, micro_batches=2, **options)


@pytest.mark.slow
def test_a_stream_that_shares_itself_keeps_its_ranks(tmp_path, files):
    attempt(2, on_a_stream, tmp_path, files, "sharing", 2)
    with raises(rs.SettingsChanged, "ranks"):
        on_a_stream(tmp_path, files, "sharing")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("plain", 6), ("stateful", 1)])
def test_equal_shares_end_an_epoch_with_its_last_full_step(tmp_path, files, name, steps):
    on_ranks(2, on_a_stream, tmp_path, files, name, equal_shares=True, epochs=1)
    assert list(map(len, sources.steps_of(tmp_path))) == [4] * steps


def test_a_generator_is_refused_for_more_than_one_validation(tmp_path):
    with raises("empty_stream", "valid", "function"):
        sources.train(
            tmp_path,
            lambda done: rs.Loader(Plain(), batch_size=2),
            None,
            1,
            lambda done: rs.Loader(sources.generate(), batch_size=2),
        )


def test_a_state_that_cannot_be_had_is_done_without(tmp_path):
    class Unwilling(Stateful):
        def state_dict(self, needs_more):
            return {}

    resume_after(tmp_path, 3, Unwilling)
    sources.assert_each_sample_once(tmp_path, epochs=1)


@pytest.mark.slow
def test_a_persistent_worker_keeps_counting_its_epochs(tmp_path):
    class Counting(sources.Counting, data.IterableDataset):
        pass

    def loader(done=0):
        return data.DataLoader(Counting(), 5, num_workers=1, persistent_workers=True)

    toy.with_stops(sources.train, tmp_path, loader, stop_at="every step", micro_batches=1)
    plain = loader()
    assert sources.steps_of(tmp_path) == [sorted(batch["id"].tolist()) for _ in range(2) for batch in plain]


def shuffled_inside(files):
    stream = sources.hugging_face(files, lambda stream: stream.shuffle())
    return lambda: (yield from stream)


@pytest.mark.slow
def test_an_unseeded_shuffle_is_also_found_inside_a_generator_function(tmp_path, files):
    with raises("unrepeatable_stream", "seed"):
        sources.train(tmp_path, lambda done: rs.Loader(shuffled_inside(files), batch_size=2))

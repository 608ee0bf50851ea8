"""The ledger's records, and the chain of its segments."""

import math
from pathlib import Path

import pytest

import resumable as rs
from resumable.history.ledger import Ledger, encode, first_line, readable
from resumable.history.records import RECORD_TYPES, from_line, search_text, to_line
from resumable.storage.checked_json import FORMAT, seal
from tests.support import toy

PATH = Path("start-0001.jsonl")
COUNTERS = vars(rs.Progress())
# The least that each kind has had since the first release. A reader may ask for no more, and must ask for no less.
SMALLEST = [
    {"kind": "start", "parent": 0, "progress": COUNTERS, "cause": "", "time": 1, "notes": [], "settings": {}},
    {"kind": "step", "step": 1, "samples": 2, "weight": 2, "values": {}, "seconds": 0.5},
    {"kind": "scores", "step": 1, "values": {}, "progress": COUNTERS},
    {"kind": "closing", "step": 1, "values": {}, "progress": COUNTERS},
    {"kind": "saved", "start": 1, "step": 1},
    {"kind": "stop", "status": "failed", "cause": "", "time": 1.5},
    {"kind": "note", "text": ""},
]


def step_record(step, values):
    return {"kind": "step", "step": step, "samples": 1, "weight": 1.0, "values": values, "seconds": 0.0}


@pytest.mark.parametrize("record", SMALLEST, ids=lambda record: record["kind"])
def test_a_record_needs_exactly_its_required_fields(record):
    assert from_line(to_line(record), PATH) == record
    for name in record:
        without = {key: value for key, value in record.items() if key != name}
        assert from_line(seal(without), PATH) is None
        assert from_line(seal({**record, name: None}), PATH) is None


@pytest.mark.parametrize("counters", [{**COUNTERS, "extra": 0}, {"step": 0}, {**COUNTERS, "step": None}, []])
def test_counters_must_be_exactly_those_of_progress(counters):
    assert from_line(to_line({**step_record(1, {}), "progress": counters}), PATH) is None


def test_a_newer_format_is_not_taken_for_corruption():
    with pytest.raises(rs.NewerFormat):
        from_line(seal({"kind": "unheard of", "format": FORMAT + 1}), PATH)


def test_a_value_that_is_not_finite_is_read_back_as_nan():
    record = from_line(to_line(step_record(1, {"a": math.inf, "b": 0.5})), PATH)
    values = readable(record["values"])
    assert math.isnan(values["a"]) and values["b"] == 0.5


@pytest.mark.parametrize("tag", ["train/loss", 'valid/"é" score', "損失"])
def test_a_tag_is_found_in_the_lines_of_both_encoders(tag):
    assert search_text(tag) in to_line(step_record(1, {tag: 1.0}))
    assert search_text(tag) in to_line({"kind": "scores", "values": {tag: 1.0}})


def test_every_field_that_a_run_writes_is_declared(tmp_path):
    toy.train(tmp_path, max_steps=8)
    records = list(Ledger(tmp_path).records(1))
    assert {record["kind"] for record in records} >= {"start", "step", "scores", "saved", "stop"}
    for record in records:
        assert record.keys() <= RECORD_TYPES[record["kind"]].__annotations__.keys()


def write_segment(run, start, parent, steps):
    opening = {"parent": parent, "progress": {**COUNTERS, "step": steps[0] - 1}, "cause": "", "notes": []}
    lines = [first_line({**opening, "settings": {}})]
    lines += [encode(step_record(step, {"start": start})) for step in steps]
    (run / "ledger").mkdir(exist_ok=True)
    (run / "ledger" / f"start-{start:04d}.jsonl").write_bytes(b"".join(lines))


def test_the_history_follows_the_chain_of_starts_in_both_directions(tmp_path):
    write_segment(tmp_path, 1, 0, range(1, 2000))  # Longer than a block that is read backwards.
    write_segment(tmp_path, 2, 1, range(1901, 2100))
    write_segment(tmp_path, 3, 1, range(1501, 1503))  # Goes back to before start 2.
    ledger = Ledger(tmp_path)
    assert ledger.chain() == [(1, 1500), (3, math.inf)]
    assert rs.read(tmp_path).history("start") == [(step, 1 if step <= 1500 else 3) for step in range(1, 1503)]
    assert list(ledger.steps_backwards()) == list(ledger.steps())[::-1]
    assert ledger.progress().step == 1502

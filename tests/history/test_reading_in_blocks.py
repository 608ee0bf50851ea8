"""Reading the ledger in blocks gives what decoding each line gives, with the same warnings, whatever it holds."""

import io
import itertools
import math
import random
import warnings

import pytest

import resumable as rs
from resumable.history import usual_steps
from resumable.history.ledger import Ledger, encode, first_line
from resumable.history.progress import Progress
from resumable.history.records import from_line, search_text
from resumable.history.step_cursor import steps_side_by_side
from resumable.history.usual_steps import UsualSteps
from resumable.storage.checked_json import SEAL_SIZE, are_intact, seal, sealed

ODD_TAGS = ['a"b', "}", '},"seconds":1', "{\n", "grüß\\", "weight", "step", '"loss":', ""]
SEEDS = range(40)


@pytest.fixture(autouse=True, params=[700, 4000])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(usual_steps, "_BLOCK", request.param)


def step_lines(seed, first, last, clock=1.0, differs_at=None):
    """With one seed, the steps' results are the same for any `clock`."""
    lines = []
    for step in range(first, last + 1):
        chance = random.Random(f"{seed} {step}")
        values = {"loss": chance.choice([1 / step, -1e-30, 3, math.nan]) if step != differs_at else 7.5}
        if chance.random() < 0.1:
            values[chance.choice(ODD_TAGS)] = chance.random()
        record = {"kind": "step", "step": step, "samples": 8, "weight": 8.0, "values": values, "seconds": step * clock}
        if chance.random() < 0.1:
            record |= chance.choice(
                [{"idle": True}, {"data": "x}y"}, {"data": '"'}, {"progress": vars(Progress(step=step))}]
            )
        lines.append(encode(record))
        if chance.random() < 0.05:
            scores = {"valid": -1 if -step == differs_at else step}
            lines.append(encode({"kind": "scores", "step": step, "values": scores, "progress": vars(Progress())}))
    return lines


def damage(lines, chance):
    index = chance.randrange(1, len(lines))
    line = lines[index]
    at = chance.randrange(len(line) or 1)
    fields = b"{" + line[SEAL_SIZE:-1]
    lines[index] = chance.choice(
        [
            line[:at] + bytes([chance.randrange(256)]) + line[at + 1 :],
            line[:at],
            line[:at] + b"\n" + line[at:],
            b"",
            line + line,
            # Their checksums are right.
            sealed(fields.replace(b'"samples":8', b'"samples":8.5')),
            sealed(fields.replace(b'"weight":8.0', b'"weight":null')),
            sealed(fields.replace(b'"seconds"', b'"hours"')),
            sealed(fields[:-1] + b',"progress":{}}'),
            sealed(fields[:-1]),
        ]
    )


def write_run(path, seed, faults=0, **options):
    """The second start goes back from step 120 to step 90."""
    (path / "ledger").mkdir(parents=True)
    chance = random.Random(f"{seed} {path.name}")
    for start, (first, last) in enumerate([(1, 120), (91, 200)], 1):
        progress = vars(Progress(step=first - 1))
        opening = {"cause": "", "parent": start - 1, "progress": progress, "notes": [], "settings": {}}
        lines = [first_line(opening), *step_lines(seed, first, last, **options)]
        for _ in range(faults):
            damage(lines, chance)
        torn = lines[-1][:50] if seed % 2 else b""
        segment(path, start).write_bytes(b"".join(lines) + torn)
    return path


def segment(run, start):
    return run / "ledger" / f"start-{start:04d}.jsonl"


def plain_records(run, start, containing=b""):
    path = segment(run, start)
    for number, line in enumerate(io.BytesIO(path.read_bytes()), 1):
        if containing in line:
            if record := from_line(line, path):
                yield record
            elif line.endswith(b"\n"):
                warnings.warn(f"Line {number} of {path} is damaged; the history lacks it.", stacklevel=1)


def plain_steps(run, containing=b""):
    for start, last_step in (1, 90), (2, math.inf):
        for record in plain_records(run, start, containing):
            if record["kind"] != "start" and record["step"] <= last_step:
                yield record


def plain_history(run, tag):
    records = [record for record in plain_steps(run, search_text(tag)) if tag in record["values"]]
    return [(each["step"], math.nan if each["values"][tag] is None else each["values"][tag]) for each in records]


def observed(read, *arguments):
    """What it gives, as text so that NaN and the numbers' types count, and what it warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = repr(list(read(*arguments)))
    return result, [str(warning.message) for warning in caught]


def test_most_steps_stay_undecoded(tmp_path):
    parts = Ledger(write_run(tmp_path / "run", 0)).steps_in_blocks()
    assert sum(len(part.lines) for part in parts if isinstance(part, UsualSteps)) > 150


@pytest.mark.parametrize("seed", SEEDS)
def test_records_curves_and_tags(tmp_path, seed):
    run = write_run(tmp_path / "run", seed, faults=seed % 4)
    view = rs.read(run)
    for containing in b"", b"loss", b"valid", b"null", b"absent":
        assert observed(Ledger(run).steps, containing) == observed(plain_steps, run, containing)
        forwards, _ = observed(lambda text: reversed(list(plain_steps(run, text))), containing)
        assert observed(Ledger(run).steps_backwards, containing) == (forwards, [])
    for tag in "loss", "valid", *ODD_TAGS:
        assert observed(view.history, tag) == observed(plain_history, run, tag)
        assert observed(lambda tag: view.histories([tag])[tag], tag)[0] == observed(plain_history, run, tag)[0]
    plain_tags = observed(lambda: sorted({tag for record in plain_steps(run) for tag in record["values"]}))
    assert observed(lambda: view.tags) == plain_tags


@pytest.mark.parametrize("seed", SEEDS)
def test_a_copy_has_the_sound_lines_up_to_its_step(tmp_path, seed):
    run = write_run(tmp_path / "run", seed, faults=seed % 4)
    step = 91 + 2 * seed

    def copied():
        Ledger(run).copy(2, step, tmp_path / "copy", "a fork")
        return segment(tmp_path / "copy", 2).read_bytes().splitlines(keepends=True)[:-1]

    expected = observed(lambda: [encode(each) for each in plain_records(run, 2) if each.get("step", 0) <= step])
    assert observed(copied) == expected


def plain_values_by_step(run):
    for step, records in itertools.groupby(plain_steps(run), lambda record: record["step"]):
        values = {}
        for record in records:
            values |= {name: record[name] for name in ("samples", "weight") if name in record} | record["values"]
        yield step, values


@pytest.mark.parametrize("seed", SEEDS)
def test_two_histories_side_by_side(tmp_path, seed):
    one = write_run(tmp_path / "one", seed, faults=seed % 4 == 1)
    scored_steps = [record["step"] for record in map(lambda line: from_line(line, one), step_lines(seed, 1, 200))]
    scored_steps = [step for step in scored_steps if scored_steps.count(step) > 1]
    differs_at = -scored_steps[seed % len(scored_steps)] if seed % 3 else 5 * seed + 1
    other = write_run(tmp_path / "other", seed, faults=seed % 4 == 2, clock=1 / 3, differs_at=differs_at)

    def first_unequal(pairs):
        return next(((ours, theirs) for ours, theirs in pairs if ours != theirs), ())

    quick = observed(lambda: first_unequal(steps_side_by_side(Ledger(one), Ledger(other))))
    assert quick == observed(lambda: first_unequal(zip(*map(plain_values_by_step, (one, other)), strict=False)))
    assert quick[0] != "[]"


def test_equal_steps_are_passed_over(tmp_path):
    ledgers = [Ledger(write_run(tmp_path / str(clock), 0, clock=clock)) for clock in (1.0, 1 / 3)]
    steps = [step for (step, _), _ in steps_side_by_side(*ledgers)]
    assert steps[-1] == 200
    assert len(steps) < 200


def test_a_step_whose_values_are_no_json_is_damage(tmp_path):
    run = write_run(tmp_path / "run", 0)
    lines = segment(run, 1).read_bytes().splitlines(keepends=True)
    lines[5] = sealed(b'{"kind":"step","step":5,"samples":8,"weight":8.0,"values":{"loss":oops},"seconds":1}')
    segment(run, 1).write_bytes(b"".join(lines))
    curve, warned = observed(rs.read(run).history, "loss")
    assert (curve, warned) == observed(plain_history, run, "loss")
    assert "Line 6 " in warned[0]
    assert Ledger(run).faults(saved_step=0)[0] == warned[0]


def test_every_changed_byte_is_noticed():
    lines = [seal({"number": number}) for number in range(3)]
    assert are_intact(lines)
    for index, line in enumerate(lines):
        for at in range(len(line)):
            changed = line[:at] + bytes([line[at] ^ 1]) + line[at + 1 :]
            assert not are_intact([*lines[:index], changed, *lines[index + 1 :]])
            assert not are_intact([*lines[:index], line[:at], *lines[index + 1 :]])

"""A ledger that lacks a step is reported, and not compared out of step."""

import pytest

import resumable as rs
from tests.support.ledgers import write_run


@pytest.mark.parametrize("order", [1, -1])
def test_the_run_with_the_gap_is_named(tmp_path, order):
    sound = write_run(tmp_path / "sound", [3.0, 2.0, 1.0])
    holed = write_run(tmp_path / "holed", [3.0, 2.0, 1.0])
    (ledger,) = holed.glob("ledger/*")
    lines = ledger.read_bytes().splitlines(keepends=True)
    del lines[2]
    ledger.write_bytes(b"".join(lines))

    with pytest.raises(rs.ResumableError) as error:
        rs.diff(*[sound, holed][::order])
    assert error.value.kind == "ledger_gap"
    assert str(holed) in str(error.value)
    assert str(sound) not in str(error.value)

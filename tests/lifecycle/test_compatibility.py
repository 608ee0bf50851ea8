"""Whether a resume is still the same run, from its settings alone."""

import pytest

import resumable as rs
from resumable.lifecycle.compatibility import Permission, describe_changes
from tests.support.errors import in_order, raises, shows


@pytest.mark.parametrize("key", ["lr", "config.lr", "optimizer.lr", "config.lr.start"])
def test_a_name_covers_every_setting_that_has_it_as_a_part(key):
    assert Permission(["lr"]).covers(key)


@pytest.mark.parametrize("key", ["config.min_lr", "config.lrs", "seed"])
def test_a_name_covers_no_setting_that_only_looks_like_it(key):
    assert not Permission(["lr"]).covers(key)


def test_a_refusal_gives_the_whole_list_to_write():
    changes = describe_changes({"config.lr": 1, "config.width": 8}, {"config.lr": 2, "config.width": 16})
    with raises(rs.SettingsChanged, in_order("config.width", 8, 16), "may_change=['lr', 'width']"):
        Permission(["lr"]).require(changes)


def test_settings_that_come_go_or_differ_are_changes():
    assert set(describe_changes({"same": 1, "gone": 1, "other": 1}, {"same": 1, "new": None, "other": 2})) == {
        "gone",
        "new",
        "other",
    }


def test_a_large_difference_is_described_briefly():
    before = {f"layer{number}": [number] * 500 for number in range(100)}
    (text,) = describe_changes({"shapes": before}, {"shapes": {}}).values()
    assert shows(text, "layer0", 97)
    assert len(text) < 600

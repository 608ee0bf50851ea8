"""When a run saves."""

import time

import pytest

from resumable.lifecycle.save_policy import SavePolicy
from tests.support.errors import raises


def saves(policy, is_ending=False, is_among_best=False, store_answers=True):
    if decision := policy.should_save(is_ending, is_among_best, lambda: store_answers):
        policy.note_save()
    return decision


def saved_steps(policy, silent_at=()):
    steps = []
    for step in range(1, 11):
        policy.note_step(step)
        if saves(policy, store_answers=step not in silent_at):
            steps.append(step)
    return steps


@pytest.mark.parametrize(("save_every", "expected"), [(3, [3, 6, 9]), ("4", [4, 8]), (None, []), ("1h", [])])
def test_it_saves_every_so_many_steps(save_every, expected):
    assert saved_steps(SavePolicy(save_every)) == expected


def test_a_save_that_a_silent_store_holds_up_is_made_as_soon_as_it_answers():
    assert saved_steps(SavePolicy(3), silent_at=[3, 4]) == [5, 6, 9]


@pytest.mark.parametrize("reason", ["is_ending", "is_among_best"])
def test_a_state_that_will_not_come_again_is_always_saved(reason):
    assert saves(SavePolicy(None), store_answers=False, **{reason: True})


def test_time_is_counted_from_the_last_save(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    policy = SavePolicy("90s")
    now += 89
    assert not policy.is_time()
    now += 1
    assert policy.is_time()
    policy.note_save()
    assert not policy.is_time()


@pytest.mark.parametrize("save_every", [0, -1, "often"])
def test_a_senseless_interval_is_refused(save_every):
    with raises("bad_time", "save_every", repr(save_every)):
        SavePolicy(save_every)


@pytest.mark.parametrize(("cost", "interval"), [(0.01, 30), (2, 200), (60, 600)])
def test_the_default_interval_follows_the_cost_of_a_save(monkeypatch, cost, interval):
    now = 1000.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    policy = SavePolicy("auto")
    policy.note_cost(cost)
    now += interval - 1
    assert not policy.is_time()
    now += 1
    assert policy.is_time()

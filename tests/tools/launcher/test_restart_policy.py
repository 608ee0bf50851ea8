"""What follows a start, for every way in which it can end."""

import dataclasses
import json
import signal

import pytest

from resumable.distributed.launcher_link import Report
from resumable.tools.launcher.restart_policy import NodeEnding, RankEnding, RestartPolicy


def rank(code, first_step=0, step=10, runs=1, time=0.0, is_final=False, is_bystander=False, **more):
    report = Report(1, runs, first_step, step, step > first_step, is_final, is_bystander)
    return RankEnding(0, code, time, report, **more)


def decide(policy, *ranks, **node):
    return policy.decide([NodeEnding(list(ranks), **node)])


@pytest.fixture
def policy():
    return RestartPolicy(max_restarts=None, max_in_vain=5)


@pytest.mark.parametrize(
    ("ranks", "code"),
    [
        ([rank(0), rank(0)], 0),
        ([rank(75), rank(75)], 75),
        ([rank(75), rank(-9)], 75),
        ([rank(0), rank(1)], None),
        ([rank(-9), rank(1, is_bystander=True)], None),
        ([rank(3, step=0), rank(75, step=0, was_asked=True)], None),
        ([rank(1, is_bystander=True), rank(4, is_final=True, time=1)], 4),
        ([rank(2, step=0)], 2),
        ([rank(2)], None),
    ],
)
def test_one_start(policy, ranks, code):
    assert decide(policy, *ranks).exit_code == code


def test_the_exit_code_is_that_of_the_rank_that_failed_first():
    ranks = [rank(1, is_bystander=True), rank(-9, time=1, is_by_launcher=True), rank(-11, time=2), rank(5, time=3)]
    assert decide(RestartPolicy(max_restarts=0, max_in_vain=5), *ranks).exit_code == 128 + 11


def test_it_backs_off_and_gives_up_when_no_step_is_gained(policy):
    decisions = [decide(policy, rank(7)) for _ in range(7)]
    assert [each.delay for each in decisions[:-1]] == [0, 0, 2, 4, 8, 16]
    assert [each.exit_code for each in decisions] == [None] * 6 + [7]


@pytest.mark.parametrize(
    "gain",
    [rank(1, step=11), rank(1, first_step=5, step=7), rank(1, runs=2, step=1)],
    ids=["further", "from a later checkpoint", "in the script's next run"],
)
def test_a_gained_step_ends_the_backing_off(policy, gain):
    for _ in range(5):
        decide(policy, rank(1))
    assert decide(policy, gain).delay == 0
    assert policy.tally.in_vain == 0


def test_restarts_that_gain_steps_have_no_limit_unless_one_is_given():
    for limit, expected in (None, [None] * 50), (3, [None, None, None, 137]):
        policy = RestartPolicy(max_restarts=limit, max_in_vain=0)
        assert [decide(policy, rank(-9, step=step + 1)).exit_code for step in range(len(expected))] == expected


def test_an_error_before_the_very_first_step_gets_one_more_try_and_a_kill_gets_all(policy):
    assert [decide(policy, rank(1, step=0)).exit_code for _ in range(2)] == [None, 1]
    assert decide(policy, rank(-9, step=0)).exit_code is None


def test_a_signal_is_followed_by_no_restart(policy):
    assert decide(policy, rank(-9), is_leaving=True).exit_code == 75
    assert decide(policy, rank(3), is_leaving=True).exit_code == 3
    assert decide(policy, rank(-signal.SIGINT, is_by_signal=True), is_leaving=True).exit_code == 130


@pytest.mark.parametrize(("min_nodes", "code"), [(1, None), (2, 75)])
def test_the_other_nodes_go_on_if_enough_are_left(min_nodes, code):
    nodes = [NodeEnding([rank(75)]), NodeEnding([rank(75)], is_leaving=True)]
    assert RestartPolicy(0, 0, min_nodes).decide(nodes).exit_code == code


def test_a_newcomer_is_no_failure_and_a_lost_node_is_one():
    policy = RestartPolicy(max_restarts=0, max_in_vain=5)
    asked = rank(75, was_asked=True)
    assert decide(policy, asked, wants_new_group=True).exit_code is None
    assert policy.decide([NodeEnding([asked]), NodeEnding(is_lost=True)]).exit_code == 1


def test_an_ending_travels_between_nodes():
    ending = NodeEnding([rank(-9, is_by_signal=True)], is_leaving=True, wants_new_group=True)
    assert NodeEnding.from_json(json.loads(json.dumps(dataclasses.asdict(ending)))) == ending

"""Checking between validation batches whether any rank has failed or been asked to stop."""

import time
from collections.abc import Set

from resumable.distributed.metric_reduction import Meeting, Terms
from resumable.lifecycle.stop_requests import Request, preemption_in
from resumable.training.training_setup import TrainingSetup

_SECONDS_BETWEEN_CHECKS = 0.25
_FAILED = ("failed", "ranks")
_HAS_BATCH = ("has batch", "ranks")
_QUICK = ("quick", "ranks")


class Preemption(Exception):
    """The run has been preempted, and leaves this validation to its next start."""


class InterruptCheck:
    """Lets the ranks meet a few times a second in a validation.

    Args:
        setup: The ranks, and the tracked objects.
        may_give_up: Whether a preemption ends the validation. Otherwise, only a rank that has left is noticed.
    """

    def __init__(self, setup: TrainingSetup, may_give_up: bool) -> None:
        self.requests: set[Request] = set()  # All that have come from outside meanwhile.
        self.may_leave_trace = False  # Whether the model or the loss has a metric, which is not put back.
        self._setup = setup
        self._may_give_up = may_give_up
        self._tracked_before = setup.hash_of_tracked(is_thorough=True) if may_give_up else None
        self._batches = 0
        # The ranks' clocks differ, so they count batches, and agree on how many make a quarter of a second.
        self._batches_between_checks = 1
        self._next_check = 1
        self._last_check = time.monotonic()

    def before_batch(self) -> None:
        """Call it before each batch that every rank has.

        Raises:
            Preemption: The run is to end, and validating again later would do no harm.
        """
        self._batches += 1
        if self._batches < self._next_check:
            return
        now = time.monotonic()
        was_quick = now - self._last_check < _SECONDS_BETWEEN_CHECKS / 2
        self._last_check = now
        own_requests = self._setup.lifecycle.launch.listener.poll() if self._may_give_up else set()
        meeting = self._meet({_QUICK: [float(was_quick)]}, own_requests)
        self.requests |= meeting.requests
        if preemption_in(meeting.requests) and self.left_no_trace():
            raise Preemption
        if self._batches > 1 and meeting.totals[_QUICK] == self._setup.world.size:
            self._batches_between_checks *= 2
        else:
            self._batches_between_checks = max(1, self._batches_between_checks // 2)
        self._next_check = self._batches + self._batches_between_checks

    def before_round(self, has_batch: bool) -> int:
        """For a stream, call it in place of `before_batch`. Say if this rank `has_batch`, and learn how many have."""
        self.before_batch()
        return int(self._meet({_HAS_BATCH: [float(has_batch)]}).totals[_HAS_BATCH])

    def after_set(self) -> None:
        """Call it after a set's last batch."""
        self._meet({})

    def fail(self, error: Exception) -> None:
        """Raise this rank's `error` on all ranks."""
        self._meet({_FAILED: [1.0]}, error=error)

    def left_no_trace(self) -> bool:
        """Whether tracked state is as it was. If the loss has written to it, validating again would write twice."""
        is_unchanged = self._setup.hash_of_tracked(is_thorough=True) == self._tracked_before
        return all(self._setup.world.gather(is_unchanged and not self.may_leave_trace))

    def _meet(self, terms: Terms, requests: Set[Request] = frozenset(), error: Exception | None = None) -> Meeting:
        def raise_own_error() -> None:
            if error:
                raise error

        meeting = self._setup.lifecycle.reducer.meet("a validation's batch", 0, terms, requests)
        if _FAILED in meeting.totals:
            self._setup.world.together(raise_own_error)
        return meeting

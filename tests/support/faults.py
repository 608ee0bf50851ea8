"""Faults for a run to recover from."""

from unittest import mock

from resumable.lifecycle.recovery.recovery import Recovery


def without_rescue():
    """A context in which an error loses the steps since the last save, as a kill of all ranks does."""
    return mock.patch.object(Recovery, "rescue", lambda *_: None)

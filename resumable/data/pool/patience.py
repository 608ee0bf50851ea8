"""How long to wait for a batch before its worker counts as stuck."""

import math

# A batch gets this many tries, each on a new worker. With the least patience, they take 15 + 30 + 60 seconds.
ATTEMPTS = 3
LEAST_SECONDS = 15.0
_MARGIN = 10
_MARGIN_BESIDE_TIMEOUT = 2
_LEAST_SECONDS_TO_END = 0.5
_MOST_SECONDS_TO_END = 2.0


class Patience:
    """Learns how long a loader's batches take.

    Args:
        timeout: The user's limit in seconds, or 0 for none.
    """

    def __init__(self, timeout: float) -> None:
        self._users_timeout = timeout
        self._longest = 0.0
        self._longest_first = 0.0  # Of a worker's first batches, which include its start.

    def seconds_to_end(self, is_busy: bool) -> float:
        """How long a worker may take to end when its loader is closed. One that `is_busy` may be stuck."""
        if not is_busy:
            return _MOST_SECONDS_TO_END
        return min(max(2 * self._longest, _LEAST_SECONDS_TO_END), _MOST_SECONDS_TO_END)

    def learn(self, seconds: float, is_first: bool) -> None:
        """Note that a batch has taken so many `seconds`, and whether it `is_first` of its worker."""
        if is_first:
            self._longest_first = max(self._longest_first, seconds)
        else:
            self._longest = max(self._longest, seconds)

    def seconds(self, is_starting: bool, losses: int) -> float:
        """Return how long a worker may show no sign of life.

        Args:
            is_starting: Whether it has yet to read its first sample.
            losses: How many workers this batch has cost already. Each doubles the time.
        """
        if self._users_timeout:
            usual = max(self._users_timeout, _MARGIN_BESIDE_TIMEOUT * self._longest)
        else:
            usual = max(LEAST_SECONDS, _MARGIN * self._longest)
        if not is_starting:
            return usual * 2**losses
        if losses and self._longest_first:
            return usual * 2**losses + 2 * self._longest_first
        # Nothing says how long this worker's start should take. It may fill a cache, or fetch its own files.
        return _MARGIN * self._users_timeout * 2**losses if self._users_timeout else math.inf

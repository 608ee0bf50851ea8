"""What follows a read that has failed: it is tried again, and then its sample is left out or its batch given up."""

import errno
import time
from collections.abc import Callable, Sequence
from typing import Any

from resumable.data import pulse
from resumable.data.workers import BatchRequest, Failure
from resumable.errors import ResumableError

# The seconds before each further attempt.
PAUSES_IF_IT_MAY_PASS = (0.1, 0.5, 2.0)
_PAUSES_OTHERWISE = (0.0, 0.0, 0.0)

_PASSING_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOMEM, errno.EMFILE, errno.ENFILE),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN),
}
_NETWORK_PACKAGES = {"socket", "ssl", "http", "urllib", "urllib3", "requests", "httpx", "aiohttp", "botocore", "fsspec"}
# Our other errors are about a whole shard or its store, and say nothing of the sample.
_KINDS_OF_ONE_RECORD = ("bad_json_line", "bad_tar_member")


class ReadFailed(Exception):
    """Ends the reading of a batch.

    Args:
        failure: What the training process gets in its place.
    """

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Rereading:
    """Deals with the failed reads of one micro-batch.

    Args:
        request: For that batch.

    Attributes:
        left_out: The places of the samples that it does without.
        failures: Why, for each of those that the request had not left out already.
        mended: Describes an error that a later attempt did not have, if there was one.
    """

    def __init__(self, request: BatchRequest) -> None:
        self.left_out = request.left_out
        self.failures: tuple[Failure, ...] = ()
        self.mended: str | None = None
        self._request = request

    def kept_places(self) -> Sequence[int]:
        """The places in the batch of the samples that are not left out."""
        places = range(len(self._request.samples))
        return [place for place in places if place not in self.left_out] if self.left_out else places

    def sample(self, place: int, error: Exception, read: Callable[[], Any]) -> list[Any]:
        """Read one sample again.

        Args:
            place: Its place in the batch.
            error: What reading it has raised.
            read: Reads it, each time under the same random numbers.

        Returns:
            A list with the sample, or an empty one if it is left out.

        Raises:
            ReadFailed: If it can neither be read nor left out.
        """
        subject = self._request.name_sample(place)
        try:
            return [self._again(subject, error, read)]
        except Exception as last:
            failure = Failure.of(subject, last, None if is_beyond_samples(last) else place)
        if failure.place is None or not self._request.has_room_for([*self.failures, failure]):
            raise ReadFailed(failure)
        self.failures += (failure,)
        self.left_out |= {place}
        return []

    def batch(self, error: Exception, read: Callable[[], Any]) -> Any:
        """Return what `read` gives for the whole batch, after an `error` that no single sample has raised.

        Raises:
            ReadFailed: If it fails every time.
        """
        subject = f"Reading {self._request.describe()}"
        try:
            return self._again(subject, error, read)
        except Exception as last:
            raise ReadFailed(Failure.of(subject, last)) from None

    def note_mended(self, subject: str, error: Exception) -> None:
        """Note that reading a `subject` has raised an `error`, but has worked later."""
        self.mended = f"{subject} raised {type(error).__name__}: {error}. A later attempt has worked."

    def _again(self, subject: str, error: Exception, read: Callable[[], Any]) -> Any:
        for pause in pauses_after(error):
            wait(pause)
            try:
                result = read()
            except Exception as later:
                error = later
            else:
                self.note_mended(subject, error)
                return result
        raise error


def pauses_after(error: Exception) -> Sequence[float]:
    """How many seconds to wait before each further attempt at a read that has raised an `error`."""
    if isinstance(error, ResumableError):  # It is final, and a store has been tried for a minute already.
        return ()
    return PAUSES_IF_IT_MAY_PASS if may_pass(error) else _PAUSES_OTHERWISE


def may_pass(error: BaseException) -> bool:
    """Whether an `error`, or the one that it wraps, is of the kind that a busy disk or network gives."""
    return any(map(_is_of_disk_or_network, filter(None, (error, error.__cause__))))


def is_beyond_samples(error: Exception) -> bool:
    """Whether an `error` is one of ours that leaving out a sample would only hide."""
    return isinstance(error, ResumableError) and error.kind not in _KINDS_OF_ONE_RECORD


def wait(seconds: float) -> None:
    """Pause for so many `seconds`, without seeming stuck."""
    with pulse.taking_long():
        time.sleep(seconds)


def _is_of_disk_or_network(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | MemoryError):
        return True
    if isinstance(error, OSError) and error.errno in _PASSING_ERRNOS:
        return True
    return any(cls.__module__.partition(".")[0] in _NETWORK_PACKAGES for cls in type(error).__mro__)

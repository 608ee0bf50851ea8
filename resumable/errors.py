"""Errors whose message names a cause and a cure."""

EXIT_PREEMPTED = 75  # EX_TEMPFAIL: try again later.


class ResumableError(RuntimeError):
    """The base of every error below, and the error for a mistake in how the library is called."""


class SettingsChanged(ResumableError):
    """A resume would continue the run under other settings or data than it was saved with."""


class DamagedBundle(ResumableError):
    """Stored state is missing, or does not match its checksum."""


class NewerFormat(ResumableError):
    """A later release wrote this. It is not damage, so there is no falling back past it."""


class UnstorableState(ResumableError):
    """Some state could only be stored by pickling it."""


class SampleError(ResumableError):
    """The data set or the collate function raised."""


class Diverged(ResumableError):
    """Too many steps in a row were skipped."""


class Busy(ResumableError):
    """Another process holds the run's folder."""


class Fenced(ResumableError):
    """A later start has taken over a run in an object store."""


class Preempted(SystemExit):
    """The process should end now, and be started again later."""

    def __init__(self, cause: str = "") -> None:
        super().__init__(EXIT_PREEMPTED)
        self.cause = cause

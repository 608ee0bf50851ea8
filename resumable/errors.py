"""The errors that this package raises. Each message says what happened, the values, and what to write."""

EXIT_PREEMPTED = 75  # EX_TEMPFAIL: try again later.


class ResumableError(RuntimeError):
    """The base of every error below, and the error for a mistake in how the library is called.

    Args:
        *args: The message.
        kind: A short name for the cause, such as "run_exists". Messages may be reworded, but kinds stay.

    Example:
        >>> try:
        ...     rs.read("no/such/folder")
        ... except rs.ResumableError as error:
        ...     error.kind
        'no_run'
    """

    kind = "unspecified"

    def __init__(self, *args: object, kind: str | None = None) -> None:
        super().__init__(*args)
        if kind:
            self.kind = kind


class SettingsChanged(ResumableError):
    """A resume would continue the run under other settings or data than it was saved with."""

    kind = "settings_changed"


class DamagedBundle(ResumableError):
    """A checkpoint's files are missing, or do not match their checksums."""

    kind = "damaged_bundle"


class NewerFormat(ResumableError):
    """A later release wrote this. It is not damage, so there is no falling back past it."""

    kind = "newer_format"


class UnstorableState(ResumableError):
    """Some state could only be stored by pickling it."""

    kind = "unstorable_state"


class SampleError(ResumableError):
    """The data set or the collate function raised an error. The message names the sample."""

    kind = "sample_error"


class Diverged(ResumableError):
    """Too many steps in a row were skipped, because their loss or gradient was not finite."""

    kind = "diverged"


class Busy(ResumableError):
    """Another process is running in the folder."""

    kind = "busy"


class Fenced(ResumableError):
    """A later start has taken over the run, or its folder was deleted, so this process may write nothing more."""

    kind = "fenced"


class StateGone(Exception):
    """The state of the last finished step can no longer be had. It never reaches a script: the message is a clause."""


class Hung(BaseException):
    """Breaks out of a step that stands still, past any `except Exception`. The run then raises an ordinary error."""


class Preempted(SystemExit):
    """The process should end now with the exit code 75, and be started again later.

    Args:
        cause: Why, such as "SIGTERM".
    """

    def __init__(self, cause: str = "") -> None:
        super().__init__(EXIT_PREEMPTED)
        self.cause = cause

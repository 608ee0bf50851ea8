"""Noticing the kernels that have run although they have no deterministic form. torch only warns of them."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

_WARNING = re.compile(
    r"(?P<kernel>.+?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
)


class InexactKernels:
    """Takes torch's warnings of such kernels, whatever filters the script has set, and keeps the kernels' names.

    Attributes:
        names: All that this process has seen in the run.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._new: set[str] = set()
        self._is_listening = False
        self._filter: Any = None
        self._show: Any = None
        self._show_others: Any = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take the warnings until the `with` block ends."""
        self._is_listening = True
        self.stay_first()
        try:
            yield
        finally:
            self._is_listening = False
            if warnings.showwarning is self._show:
                warnings.showwarning = self._show_others
            with contextlib.suppress(ValueError):
                warnings.filters.remove(self._filter)  # type: ignore[attr-defined]

    def stay_first(self) -> None:
        """Get ahead of any filter or handler that the script has added since, such as `filterwarnings("ignore")`."""
        if not warnings.filters or warnings.filters[0] is not self._filter:
            warnings.filterwarnings("always", _WARNING.pattern, UserWarning)
            self._filter = warnings.filters[0]
        if warnings.showwarning is not self._show:
            self._take_over_showing()

    def take_new(self) -> set[str]:
        """Return the names that no earlier call has returned."""
        new = self._new
        self._new = set()
        return new

    def _take_over_showing(self) -> None:
        show_others = warnings.showwarning

        def show(message: Any, *details: Any, **more: Any) -> None:
            found = _WARNING.match(str(message))
            if not (found and self._is_listening):
                show_others(message, *details, **more)
            elif found["kernel"] not in self.names:
                self.names.add(found["kernel"])
                self._new.add(found["kernel"])

        self._show = show
        self._show_others = show_others
        warnings.showwarning = show

"""Ending a failed rank without unloading its modules. For torch that takes longer than all the rest of a restart."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
from threading import _shutdown as wait_for_threads  # type: ignore[attr-defined]
from typing import NoReturn


def exit_quickly(code: int) -> NoReturn:
    """Do what Python promises at its end, and exit with `code`. Objects that are still alive get no `__del__`."""
    try:
        wait_for_threads()  # Those that are no daemons.
        atexit._run_exitfuncs()
        _close_files()
        ctypes.CDLL(None).fflush(None)  # What libraries have printed from C.
    finally:
        os._exit(code)


def _close_files() -> None:
    """Write out the files that the script has left open, such as a log."""
    objects = gc.get_objects()
    file_types = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    files = [each for each in objects if type(each) in file_types]
    # Python's own kinds of file only need flushing. One such as gzip's also writes an ending, into one of those.
    wrappers = [file for file in files if type(file).__module__ != "_io"]
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for group, method in (files, "flush"), (wrappers, "close"), (files, "flush"), (streams, "flush"):
        for file in group:
            with contextlib.suppress(Exception):  # It may be closed already, or its disk full.
                getattr(file, method)()

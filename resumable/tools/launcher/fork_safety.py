"""Making an import in the warm process, and noticing if its forks could not share it. It needs Linux's /proc."""

import contextlib
import importlib
import os
import stat
import sys
from collections.abc import Iterator, Set
from pathlib import Path

# The variables that differ between ranks or between starts. The warm process has none of them.
VARIABLES_OF_A_START = frozenset(
    {
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "ROLE_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "GROUP_WORLD_SIZE",
        "ROLE_WORLD_SIZE",
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RESTART_COUNT",
    }
)
# Threads that a fork does not miss. pyarrow's allocator has one.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)


def import_and_check(module: str, expected: Set[str]) -> str | None:
    """Import a module.

    Args:
        module: Its name.
        expected: The modules that it may bring with it.

    Returns:
        Why this process must now not be forked, as the end of a sentence about the module. None if it may.
    """
    modules = set(sys.modules)
    threads = _threads()
    descriptors = _descriptors()
    with _noting_variables_read() as variables:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            return f"raises {type(error).__name__} outside the script"
    if read := variables & VARIABLES_OF_A_START:
        return f"reads {min(read)}"
    if unexpected := sys.modules.keys() - modules - expected:
        return f"imports {min(unexpected)}"
    if _has_started_device():
        return "starts the accelerator"
    if _descriptors() - descriptors:
        return "keeps a file or a connection open"
    if _threads() - threads and _threads_after_a_fork() - threads:
        return "starts a thread"
    return None


@contextlib.contextmanager
def _noting_variables_read() -> Iterator[set[str]]:
    names: set[str] = set()
    usual = type(os.environ)

    class Watched(usual):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> str:
            names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Watched  # The object stays, as a module may keep it.
    try:
        yield names
    finally:
        os.environ.__class__ = usual


def _has_started_device() -> bool:
    """CUDA's driver also starts threads, which give away a mere `torch.cuda.is_available()`."""
    backends = [sys.modules.get(name) for name in ("torch.cuda", "torch.xpu")]
    return any(backend and backend.is_initialized() for backend in backends)


def _threads() -> set[str]:
    found = set()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            if (thread / "comm").read_text().strip() not in _HARMLESS_THREADS:
                found.add(thread.name)
    return found


def _threads_after_a_fork() -> set[str]:
    """A library that is ready for forks ends its threads at one, and starts them again on use. OpenBLAS does."""
    child = os.fork()
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    return _threads()


def _descriptors() -> set[str]:
    """The open files and connections, whose position all forks would share. A device such as /dev/null has none."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if not stat.S_ISCHR(os.fstat(int(name)).st_mode):
                found.add(name)
    return found

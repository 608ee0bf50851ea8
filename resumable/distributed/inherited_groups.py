"""Keeping a fork from freeing its parent's process groups.

Freeing a gloo group joins its threads. A fork does not have them, so it may crash. It can come to free one without
running any code of its own: Python empties the thread-local data of all other threads in it, and DTensor's caches there
hold on to groups that have ended.
"""

import os
import weakref
from typing import Any

from torch.distributed.distributed_c10d import _world as torchs_groups

_known: weakref.WeakSet[Any] = weakref.WeakSet()
_held: list[list[Any]] = []  # An entry for each fork that is being made. In the fork it stays.


def hold_across_forks() -> None:
    """Let no later fork free any of the groups that torch has now. This process frees them as ever."""
    _known.update(torchs_groups.pg_map)


def _hold() -> None:
    _held.append(list(_known))


def _let_go() -> None:
    if _held:  # Empty if this module was imported while another thread was forking.
        _held.pop()


os.register_at_fork(before=_hold, after_in_parent=_let_go)

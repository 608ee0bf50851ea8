"""The process groups of this process: making them, and ending them without waiting for a rank that has failed.

They outlive a run, as a script may hold several runs and a group cannot always be made twice.
"""

import atexit
import contextlib
import functools
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group, _get_default_store
from torch.distributed.distributed_c10d import _world as torchs_groups

from resumable.distributed import local_sockets, rendezvous
from resumable.distributed.failure_alarm import FailureAlarm, Process
from resumable.distributed.local_sockets import LocalSockets
from resumable.distributed.own_sockets import kept_from_forks

# When all ranks raise the same error, the user's own group stays usable. They get this long to do so.
_PATIENCE_WITH_USERS_GROUP = 5.0


class Groups:
    """torch's default group, and the control group beside it.

    Attributes:
        control: None means the default group. Its connections stay open while anything refers to it, so do not keep it.
        local: A quicker way for small messages, if all ranks are on one machine.
        processes: Each rank's. They are still known after a failure.
    """

    def __init__(self) -> None:
        self.control: Any = None
        self.local: LocalSockets | None = None
        self.processes: list[Process] = []
        self._default_is_ours = False
        self._control_belongs_to: Any = None  # The default group at the time when the control group was made.
        self._alarm: FailureAlarm | None = None
        self._was_aborted = False
        self._kept_until_exit: list[Any] = []
        self._lock = threading.Lock()

    def own_default(self) -> None:
        """Note that the default group was made by us, and so is ours to end."""
        self._default_is_ours = True
        atexit.register(self._at_exit)

    def make_control(self, wire: torch.device, timeout: float) -> None:
        """Make the control group, unless the present default group has one. Every rank calls it.

        Args:
            wire: The device whose tensors the default group carries.
            timeout: In seconds, if the default group does not tell its own.
        """
        default: Any = dist.group.WORLD
        if self._control_belongs_to is default:
            return
        self.control = None
        self._end_local()
        host = rendezvous.this_host()
        greetings = _gather((host, Process.own(host.name), uuid.uuid4().hex))
        hosts, processes, names = zip(*greetings, strict=True)
        self.processes = list(processes)
        if rendezvous.gloo_can_connect(hosts):
            # As patient as the default group, whose timeout may be the user's own.
            options = getattr(default._get_backend(wire), "options", None)
            patience = options._timeout if options else timedelta(seconds=timeout)
            with kept_from_forks():
                self.control = dist.new_group(backend="gloo", timeout=patience)
                if rendezvous.are_one_machine(hosts):
                    pids = [process.pid for process in processes]
                    gather = functools.partial(_gather, group=self.control)
                    self.local = local_sockets.connect(dist.get_rank(), pids, gather, patience.total_seconds())
        self._alarm = None
        if not _is_all_gloo():
            self._alarm = FailureAlarm(_get_default_store(), names[0], processes, dist.get_rank())
        self._control_belongs_to = default

    def watching_for_failure(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which another rank's failure ends this rank's wait for the device."""
        if not (self._alarm and dist.is_initialized()):
            return contextlib.nullcontext()
        patience = 0.0 if self._default_is_ours else _PATIENCE_WITH_USERS_GROUP
        return self._alarm.listening(self._abort_collectives, patience)

    def leave_after_failure(self) -> None:
        """Wake the ranks that wait for this one, and wait for none of them."""
        with self._lock:
            if self._alarm:
                self._alarm.sound()
            self._end_control()
            if self._default_is_ours and dist.is_initialized() and not _is_all_gloo():
                # Freeing an NCCL group waits for its watchdog, which sleeps for seconds once it has seen a peer go.
                self._kept_until_exit += torchs_groups.pg_map
                _abort_process_group()
            self._end_default()

    def _abort_collectives(self) -> None:
        """End the collectives under way with whatever they hold.

        No update can use the result, as the ranks meet once more before it, and one of them is gone.
        """
        with self._lock:
            self._was_aborted = True
            present = [group for group in torchs_groups.pg_map if group is not self.control]
            # All at once, as ending one group waits for the device, which may be stuck in another.
            with ThreadPoolExecutor(len(present) + 1) as pool:
                pool.map(lambda group: group.abort(), present)

    def _at_exit(self) -> None:
        if not self._default_is_ours:
            return
        is_ending_on_error = hasattr(sys, "last_value")
        if is_ending_on_error or self._was_aborted:
            self.leave_after_failure()
        else:
            self._end_control()
            self._end_default()

    def _end_local(self) -> None:
        if self.local:
            self.local.close()
        self.local = None

    def _end_control(self) -> None:
        self._end_local()
        if self.control is not None and dist.group.WORLD is self._control_belongs_to:
            dist.destroy_process_group(self.control)
        self.control = None
        self._control_belongs_to = None
        self._alarm = None

    def _end_default(self) -> None:
        if self._default_is_ours and dist.is_initialized():
            dist.destroy_process_group()
        self._default_is_ours = False


def _gather(value: Any, group: Any = None) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=group)
    return values


def _is_all_gloo() -> bool:
    return dist.get_backend() == "gloo"


groups = Groups()

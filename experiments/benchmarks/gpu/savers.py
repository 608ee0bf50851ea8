"""The ways to save while training goes on: ours, `async_save` in three set-ups, and `torch.save`."""

import os
import resource
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import resumable as rs
from experiments.benchmarks.gpu.jobs import CLIP_NORM, Job, adamw
from experiments.benchmarks.gpu.loops import BareLoop, Kernels, our_loader


class Saver(Protocol):
    """A training loop, which rests just after an update, and a way to save its state."""

    loop: Iterator[None]
    stall: float  # The seconds for which the last save held up the host, before the next forward pass could begin.

    def save(self) -> None:
        """Begin a save."""

    def is_written(self) -> bool:
        """Say at once whether the last save is complete on the disk."""

    def clean_up(self) -> None:
        """Get ready for the next save, outside the time that is measured."""


class OurSaver:
    """`run.save()` in a loop of the user's own, in an open `run`."""

    def __init__(self, run: rs.Run, job: Job) -> None:
        self.stall = 0.0
        self._run = run
        self._asked_at: float | None = None
        self._earlier_manifests: set[Path] = set()
        self.loop = self._train(job)

    def _train(self, job: Job) -> Iterator[None]:
        model, _ = self._run.prepare(job.model_on(self._run.device), adamw)
        for step in self._run.steps(our_loader(job), keep_last=1):
            if self._asked_at is not None:  # The save is made between two steps, and not in `run.save()` itself.
                self.stall = time.perf_counter() - self._asked_at
                self._asked_at = None
            self.kernels = Kernels.like_the_run()
            for batch in step:
                step.backward(model(batch))
            step.update(clip_norm=CLIP_NORM)
            yield

    def save(self) -> None:
        self._asked_at = time.perf_counter()
        self._run.save()

    def is_written(self) -> bool:
        return bool(self._manifests() - self._earlier_manifests)

    def _manifests(self) -> set[Path]:
        # A checkpoint's manifest is written last. `rs.read` would tell too, but takes time away from training.
        return set(self._run.path.glob("bundles/*/manifest.json"))

    def clean_up(self) -> None:
        # The run deletes its old checkpoint itself, as part of the save.
        self._earlier_manifests = self._manifests()

    def finish(self) -> None:
        """End the run."""
        self._run.stop()
        next(self.loop, None)


class TorchSaver:
    """`torch.save` of the state of a `loop` into a `folder`, which blocks until the file is on the disk."""

    def __init__(self, loop: BareLoop, folder: Path) -> None:
        self.loop: Iterator[None] = loop
        self.stall = 0.0
        self._bare = loop
        self._folder = folder

    def save(self) -> None:
        began = time.perf_counter()
        self._write({"model": self._bare.model.state_dict(), "optimizer": self._bare.optimizer.state_dict()})
        self.stall = time.perf_counter() - began

    def _write(self, state: dict[str, Any]) -> None:
        self._folder.mkdir()
        with (self._folder / "state.pt").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    def is_written(self) -> bool:
        return True

    def clean_up(self) -> None:
        shutil.rmtree(self._folder)


class AsyncSaver(TorchSaver):
    """`async_save` with its defaults. The call copies the state to new host memory, and a thread writes that."""

    def _write(self, state: dict[str, Any]) -> None:
        self._upload: Any = dcp.async_save(state, checkpoint_id=self._folder)

    def is_written(self) -> bool:
        if not self._upload.done():
            return False
        self._upload.result()  # Raises its error.
        return True


class TunedAsyncSaver(AsyncSaver):
    """`async_save` with pinned memory that is kept, and filled in the background until the next update needs the state.

    Args:
        loop: Whose state to save.
        folder: Where.
        in_process: Whether another process writes, from shared memory. Otherwise threads of this one do.
    """

    def __init__(self, loop: BareLoop, folder: Path, in_process: bool) -> None:
        super().__init__(loop, folder)
        is_cuda = loop.device.type == "cuda"
        options = StagingOptions(
            use_pinned_memory=is_cuda,
            use_shared_memory=in_process,
            use_async_staging=True,
            use_non_blocking_copy=is_cuda,
        )
        self._stager = DefaultStager(options)
        if torch.__version__ < "2.13":
            # The stager of torch 2.11 closes its cache after each use, so that it would serve only one save.
            vars(self._stager._state_dict_stager)["close"] = lambda: None
        self._kind = AsyncCheckpointerType.PROCESS if in_process else AsyncCheckpointerType.THREAD

    def _write(self, state: dict[str, Any]) -> None:
        # Without copying ahead, the writer leaves the device alone.
        writer = dcp.FileSystemWriter(self._folder, thread_count=4, per_thread_copy_ahead=0)
        response: Any = dcp.async_save(
            state, storage_writer=writer, async_stager=self._stager, async_checkpointer_type=self._kind
        )
        self._bare.before_update = response.staging_completion.result
        self._upload = response.upload_completion


def prepare_for_async_save() -> None:
    """Give `async_save` the process group that it needs, on the loopback interface, and enough file descriptors."""
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # Each tensor in shared memory takes one.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))

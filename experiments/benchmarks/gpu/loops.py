"""One job in `run.fit`, in a bare loop and under Accelerate.

The peers' loops are iterators that take one step at a time, so that they can take turns.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch.utils.data import DataLoader

import resumable as rs
from experiments.benchmarks.gpu.jobs import CLIP_NORM, Job, adamw

OURS = "resumable"
_deterministic: Any = torch.utils.deterministic  # Its setting is a property, which type checkers do not see.


@dataclass(frozen=True)
class Kernels:
    """Which kernels torch uses.

    Attributes:
        deterministic: Whether only deterministic ones. This is strict, as with `warn_only` attention would not be.
        fills: Whether new tensors are filled before use, which torch does by default if it is deterministic.
    """

    deterministic: bool
    fills: bool

    @classmethod
    def like_the_run(cls) -> Self:
        """Within a step of a run, return the setting that gives a peer the same kernels."""
        return cls(deterministic=True, fills=_deterministic.fill_uninitialized_memory)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Use these kernels in the whole process, and then put the earlier settings back."""
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        filled = _deterministic.fill_uninitialized_memory
        had_cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default, which an open run has changed.
        torch.use_deterministic_algorithms(self.deterministic)
        _deterministic.fill_uninitialized_memory = self.fills
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
            _deterministic.fill_uninitialized_memory = filled
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn_attention)


def turn_order(names: Sequence[str], round_number: int) -> list[str]:
    """Each round begins with another contender, so that a drift of the device's speed favours none."""
    first = round_number % len(names)
    return [*names[first:], *names[:first]]


def our_run(job: Job, device: torch.device, folder: Path, engine: str = "ddp") -> rs.Run:
    """Make a run for the `job`, with every default but the progress display."""
    precision = "bf16" if job.bf16 else "fp32"
    instruments = ["loss.before_forward", "loss.places_by_step"]  # They measure the run, and are no part of it.
    return rs.Run(folder, device=device, engine=engine, precision=precision, leave_out=instruments, verbose=False)


def our_loader(job: Job) -> rs.Loader:
    """Make our loader for the `job`."""
    return rs.Loader(job.data, batch_size=job.batch_size, num_workers=job.workers)


def require_no_skips(run: rs.Run) -> None:
    """Refuse the times of a `run` that has skipped updates, as it has done less work than its peers."""
    if run.progress.updates != run.progress.step:
        raise RuntimeError(f"Only {run.progress.updates} of {run.progress.step} steps had an update.")


def fit(job: Job, device: torch.device, folder: Path, steps: int, before_forward: Callable[[], object]) -> None:
    """Take so many `steps` in `run.fit`, and call `before_forward` in each."""

    def loss(model: nn.Module, batch: Tensor) -> Tensor:
        before_forward()
        return model(batch)

    with our_run(job, device, folder) as run:
        model = job.model_on(device)
        run.fit(model, loss, train=our_loader(job), optimizer=adamw, max_steps=steps, clip_norm=CLIP_NORM)
    require_no_skips(run)


class BareLoop(Iterator[None]):
    """A training loop in plain torch.

    Args:
        job: What to train.
        device: Where.
        reads_loss: Whether to read the loss after each step. Otherwise the loop never waits for the device.

    Attributes:
        before_update: Is called just before each step of the optimizer.
    """

    def __init__(self, job: Job, device: torch.device, reads_loss: bool = False) -> None:
        self.device = device
        self.model = job.model_on(device)
        self.optimizer = adamw(self.model)
        self.before_update: Callable[[], object] = lambda: None
        self._batches = iter(_torch_loader(job, device))
        self._autocast = torch.autocast(device.type, torch.bfloat16) if job.bf16 else contextlib.nullcontext()
        self._reads_loss = reads_loss

    def __next__(self) -> None:
        batch = next(self._batches).to(self.device, non_blocking=True)
        with self._autocast:
            loss = self.model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)
        self.before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._reads_loss:
            loss.item()


class AccelerateLoop(Iterator[None]):
    """The same loop under Accelerate, with the same arguments."""

    def __init__(self, job: Job, device: torch.device, reads_loss: bool = False) -> None:
        from accelerate import Accelerator, DataLoaderConfiguration

        self._accelerator = Accelerator(
            cpu=device.type == "cpu",
            mixed_precision="bf16" if job.bf16 else "no",
            dataloader_config=DataLoaderConfiguration(non_blocking=True),
        )
        if self._accelerator.device.type != device.type:
            raise RuntimeError(f"Accelerate has chosen the device {self._accelerator.device}, and not {device}.")
        model = job.model_on(device)
        self._model, self._optimizer, loader = self._accelerator.prepare(
            model, adamw(model), _torch_loader(job, device)
        )
        self._batches = iter(loader)
        self._reads_loss = reads_loss

    def __next__(self) -> None:
        loss = self._model(next(self._batches))
        self._accelerator.backward(loss)
        self._accelerator.clip_grad_norm_(self._model.parameters(), CLIP_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._reads_loss:
            loss.item()


def _torch_loader(job: Job, device: torch.device) -> DataLoader[Any]:
    return DataLoader(job.data, job.batch_size, shuffle=True, num_workers=job.workers, pin_memory=device.type == "cuda")

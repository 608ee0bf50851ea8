"""Saving and loading GPT-2 small with Adam's moments: 1.5 GB. Linux only."""

import functools
import os
import shutil
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import resumable as rs
from experiments.benchmarks.timing import apart, in_turns, medians, peak_mb, show, timed

State = dict[str, Tensor]
warnings.filterwarnings("ignore", "torch.distributed is|TypedStorage|Detected an existing checkpoint")


class Weights(nn.Module):
    """GPT-2 small's tensors. A pass is real arithmetic, but short: about a second on two cores."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072, dropout=0) for _ in range(12)))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(tokens) + self.positions.weight[: len(tokens)])
        return nn.functional.cross_entropy(hidden @ self.tokens.weight.T, tokens)


def whole_state() -> State:
    shapes = {name: tensor.shape for name, tensor in Weights().state_dict().items()}
    return {f"{part}.{name}": torch.rand(shape) for part in ("model", "m", "v") for name, shape in shapes.items()}


def durably(save: Callable[[State, Path], Any]) -> Callable[[Path, State], None]:
    def write(folder: Path, state: State) -> None:
        folder.mkdir()
        save(state, folder / "file")
        with (folder / "file").open("rb") as file:
            os.fsync(file.fileno())

    return write


def dd(folder: Path, state: State) -> None:
    folder.mkdir()
    count = sum(tensor.nbytes for tensor in state.values()) >> 24
    words = ["if=/dev/zero", f"of={folder}/file", "bs=16M", f"count={count}", "oflag=direct", "conv=fsync"]
    subprocess.run(["dd", *words], check=True, capture_output=True)


def copy_into(state: State, loaded: State) -> None:
    for name, tensor in loaded.items():
        state[name].copy_(tensor)


SAVERS: dict[str, Callable[[Path, State], Any]] = {
    "resumable": rs.bundle.save,
    "DCP": lambda folder, state: dcp.save(state, checkpoint_id=folder),
    "DCP, 4 threads": lambda folder, state: dcp.save(
        state, storage_writer=dcp.FileSystemWriter(folder, thread_count=4)
    ),
    "torch.save": durably(torch.save),
    "safetensors": durably(safetensors.torch.save_file),
    "dd, direct": dd,
}
LOADERS: dict[str, Callable[[Path, State], Any]] = {
    "resumable": rs.bundle.load,
    "DCP": lambda folder, state: dcp.load(state, checkpoint_id=folder),
    "torch.save": lambda folder, state: copy_into(state, torch.load(folder / "file", mmap=True)),
    "safetensors": lambda folder, state: copy_into(state, safetensors.torch.load_file(folder / "file")),
}


def settle(folder: Path) -> None:
    """Delete a save, and let the disk finish with that before anything is timed."""
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def save(scratch: Path) -> None:
    def once(name: str) -> float:
        settle(scratch / "save")
        return timed(SAVERS[name], scratch / "save", state)

    state = whole_state()
    show("A durable save of 1.5 GB", medians({name: functools.partial(once, name) for name in SAVERS}, 7))


def load(scratch: Path) -> None:
    def once(name: str, is_cached: bool) -> float:
        for path in (scratch / name).iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while is_cached and file.read(1 << 20):
                    pass
        return timed(LOADERS[name], scratch / name, state)

    state = whole_state()
    for name in LOADERS:
        SAVERS[name](scratch / name, state)
    for is_cached, where in (True, "from the cache"), (False, "from a cold cache"):
        contenders = {name: functools.partial(once, name, is_cached) for name in LOADERS}
        show(f"Loading it into live tensors, {where}", medians(contenders, 7))
    # The others map their file, whose cached pages would count as theirs.
    show("Memory for that", {name: apart(load_memory, name, scratch / name)[0] for name in ("resumable", "DCP")}, "MB")


def load_memory(name: str, folder: str) -> float:
    state = whole_state()
    peak_mb()
    before = peak_mb()
    LOADERS[name](Path(folder), state)
    return peak_mb() - before


# A cycle is a step that ends in a save, and enough further ones for that to finish. Every other cycle has no save.
CYCLE, CYCLES = 3, 8
TOKENS = torch.arange(64 * CYCLE * CYCLES + 64).reshape(-1, 64)


def fused_adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def is_due(step: int) -> bool:
    return step % (2 * CYCLE) == 1


class Marked(Weights):
    """Notes when each forward pass begins, and when each backward pass has reached the first layer."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[float] = []
        self.register_forward_pre_hook(self.mark)
        self.tokens.weight.register_post_accumulate_grad_hook(self.mark)

    def mark(self, *_: Any) -> None:
        self.marks.append(time.perf_counter())


def our_fit(model: nn.Module, folder: Path) -> None:
    def loss(model: nn.Module, batch: Tensor) -> Tensor:
        if is_due(run.progress.step + 1):
            run.save()
        return model(batch[0])

    with rs.Run(folder, device="cpu", verbose=False) as run:
        run.fit(model, loss, optimizer=fused_adam, train=rs.Loader(TOKENS, batch_size=1), keep_last=CYCLES)


def our_loop(model: nn.Module, folder: Path) -> None:
    with rs.Run(folder, device="cpu", verbose=False) as run:
        run.prepare(model, fused_adam)
        for step in run.steps(rs.Loader(TOKENS, batch_size=1), keep_last=CYCLES):
            for batch in step:
                step.backward(model(batch[0]))
            step.update()
            if is_due(step.number):
                run.save()


def dcp_loop(model: nn.Module, folder: Path, stages_late: bool | None = None) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    stager = None if stages_late is None else DefaultStager(StagingOptions(False, False, stages_late, False))
    optimizer, saves = fused_adam(model), list[Any]()
    for number, tokens in enumerate(TOKENS, 1):
        model(tokens).backward()
        if saves and stages_late:
            saves[-1].staging_completion.result()
        optimizer.step()
        optimizer.zero_grad()
        if is_due(number):
            if saves:
                (saves[-1].upload_completion if stages_late else saves[-1]).result()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saves = [dcp.async_save(state, checkpoint_id=folder / str(number), async_stager=stager)]


LOOPS: dict[str, Callable[[nn.Module, Path], None]] = {
    "resumable": our_fit,
    "resumable, own loop": our_loop,
    "DCP": dcp_loop,
    "DCP, cached stager": functools.partial(dcp_loop, stages_late=False),
    "DCP, cached stager, in the background": functools.partial(dcp_loop, stages_late=True),
}


def losses(name: str, folder: str) -> tuple[float, float]:
    """The seconds that a save adds outside the passes, and to the whole of its cycle."""
    LOOPS[name](model := Marked(), Path(folder))
    marks = model.marks
    # Each cycle begins just before an update. The first two warm up.
    cycles = [marks[1 + 2 * CYCLE * number :][: 2 * CYCLE + 1] for number in range(2, CYCLES)]
    outside = [sum(end - start for start, end in zip(c[0::2], c[1::2], strict=False)) for c in cycles]
    totals = [cycle[-1] - cycle[0] for cycle in cycles]
    stalled, lost = (statistics.median(each[0::2]) - statistics.median(each[1::2]) for each in (outside, totals))
    return stalled, lost


def stall(scratch: Path) -> None:
    def once(name: str) -> tuple[float, float]:
        settle(scratch / "run")
        return apart(losses, name, scratch / "run")[0]

    results = in_turns({name: functools.partial(once, name) for name in LOOPS}, 3)
    for column, title in enumerate(["Training stalled by a background save", "Training time lost to it in all"]):
        show(title, {name: statistics.median(each[column] for each in pairs) for name, pairs in results.items()})

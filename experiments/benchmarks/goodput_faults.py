"""What both jobs of the goodput benchmark share: their plan, their faults, and a record of their steps."""

import hashlib
import json
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torch import nn

RANKS = 2
KINDS = ("dead rank", "error", "dead worker", "all killed")
# The defaults of experiments/language_model.py.
MODEL = {"width": 64, "layers": 2, "context": 128}
DROPOUT = 0.1
MAX_TOKENS = 2048
LEARNING_RATE = 5e-3


@dataclass
class Plan:
    """One job. Its folder holds it as plan.json, and is the script's only argument.

    Args:
        data: The text file to train on.
        steps: How many steps to take.
        save_every: The steps between saves. None means never, and 0 the library's default.
        faults: Each as its step, its kind and the rank that it strikes.
    """

    data: str
    steps: int
    save_every: int | None
    faults: list[tuple[int, str, int]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / "plan.json").read_text()))


class Saboteur:
    """Deals a rank its faults, each once, and notes when rank 0 begins each step."""

    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        self.plan = Plan.read(self.folder)
        self._rank = int(os.environ["RANK"])
        self._faults = {step: kind for step, kind, rank in self.plan.faults if rank == self._rank}
        self._marks = (self.folder / "marks").open("a", buffering=1)
        (self.folder / f"pid-{self._rank}").write_text(str(os.getpid()))

    def begin_step(self, step: int) -> None:
        """Call it before the forward pass of each `step`, counted from 0."""
        if self._rank == 0:
            self._marks.write(f"{os.getpid()} {step} {time.monotonic()}\n")
        if step in self._faults and not (marker := self.folder / f"fault-{step}").exists():
            marker.write_text(str(time.monotonic()))
            self._strike(self._faults[step])

    def finish(self, model: nn.Module) -> None:
        """Record the bits of the trained `model`."""
        if self._rank == 0:
            bits = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
            (self.folder / "digest").write_text(hashlib.sha256(bits).hexdigest())

    def _strike(self, kind: str) -> None:
        if kind == "error":
            raise MemoryError("The benchmark has dealt this error.")
        if kind == "dead worker":
            multiprocessing.active_children()[0].kill()
            return
        if kind == "all killed":
            for other in set(range(RANKS)) - {self._rank}:
                os.kill(int((self.folder / f"pid-{other}").read_text()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

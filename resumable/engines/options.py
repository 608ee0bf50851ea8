"""What `engine=` takes. The engines themselves are imported only when chosen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from torch import nn

from resumable.errors import ResumableError
from resumable.samplers import whole_number


def _check(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ResumableError(
            f"{name} is one of {', '.join(map(repr, choices))}; not {value!r}.", kind="bad_engine_option"
        )


@dataclass(frozen=True, kw_only=True)
class DDP:
    """A whole copy of the model on each rank. Parameters may go unused, on some ranks or on all."""

    compress: Literal["bf16", "fp16"] | None = None  # What gradients travel as.
    sync_batch_norm: bool = False  # BatchNorm over the batches of all ranks. Implies equal shares.

    def __post_init__(self) -> None:
        _check("compress", self.compress, (None, "bf16", "fp16"))


@dataclass(frozen=True, kw_only=True)
class Elastic:
    """Like DDP, with the same bits on any number of ranks."""

    threads: int = 1  # Of each rank. Their number changes bits, so it cannot be left to the launcher.

    def __post_init__(self) -> None:
        whole_number("threads", self.threads, 1)


@dataclass(frozen=True, kw_only=True)
class FSDP:
    """torch's `fully_shard`."""

    # "gradients" keeps the gathered weights from the forward to the backward pass.
    shard: Literal["full", "gradients"] = "full"
    # The modules that are gathered one at a time: classes, or a test. By default, the members of each ModuleList.
    units: type[nn.Module] | tuple[type[nn.Module], ...] | Callable[[nn.Module], bool] | None = None
    checkpoint: bool = False  # Compute each unit's activations again in the backward pass.
    offload: bool = False  # Keep the shards, and run the optimizer, on the CPU.
    gather_in_bf16: bool = False  # Halves the traffic of precision="bf16". Gradients are still summed in fp32.

    def __post_init__(self) -> None:
        _check("shard", self.shard, ("full", "gradients"))


@dataclass(frozen=True, kw_only=True)
class DeepSpeed:
    """DeepSpeed's ZeRO. `config` is a ds_config.json, or its contents."""

    stage: int | None = None  # By default the config's, or 2.
    offload: bool | None = None  # Keep and run the optimizer on the CPU.
    config: str | PathLike[str] | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        _check("stage", self.stage, (None, 0, 1, 2, 3))


EngineOptions = DDP | Elastic | FSDP | DeepSpeed

"""What `engine=` takes. The engines themselves are imported only when chosen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

from torch import nn

from resumable.errors import ResumableError
from resumable.samplers import whole_number


def _require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ResumableError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.", kind="bad_engine_option"
        )


@dataclass(frozen=True, kw_only=True)
class DDP:
    """Options of the default engine, which keeps a whole copy of the model on each rank.

    It replaces torch's DistributedDataParallel. Parameters may go unused, on some ranks or on all.

    Args:
        compress: Send gradients between ranks as "bf16" or "fp16", which halves the traffic and rounds them.
        sync_batch_norm: Compute BatchNorm's statistics over the batches of all ranks. Implies `equal_shares=True`.

    Example:
        >>> with rs.Run("runs/ddp", engine=rs.DDP(compress="bf16"), verbose=False) as run:
        ...     model = nn.Linear(4, 1)
    """

    compress: Literal["bf16", "fp16"] | None = None
    sync_batch_norm: bool = False

    def __post_init__(self) -> None:
        _require_choice("DDP.compress", self.compress, (None, "bf16", "fp16"))


@dataclass(frozen=True, kw_only=True)
class Elastic:
    """Options of the engine that is like DDP, but computes the same bits on any number of ranks.

    Training needs an explicit `micro_batches=`, as the default depends on the number of ranks.

    Args:
        threads: CPU threads of each rank. Their number changes bits, so it cannot be left to the launcher.

    Example:
        >>> engine = rs.Elastic(threads=4)  # For rs.Run(..., engine=engine).
    """

    threads: int = 1

    def __post_init__(self) -> None:
        whole_number("threads", self.threads, 1)


@dataclass(frozen=True, kw_only=True)
class FSDP:
    """Options of the engine that shards weights, gradients and optimizer state with torch's `fully_shard`.

    Args:
        shard: "full" frees a unit's gathered weights after its forward pass. "gradients" keeps them until the
            backward pass, which takes more memory and less traffic.
        units: The modules that are gathered one at a time: a class, a tuple of classes, or a function that says
            whether a module is one. By default, the members of each ModuleList.
        checkpoint: Activation checkpointing: compute each unit's activations again in the backward pass.
        offload: Keep the shards, and run the optimizer, on the CPU.
        gather_in_bf16: Halve the traffic of `precision="bf16"`, which it needs. Gradients are still summed in fp32.

    Example:
        >>> engine = rs.FSDP(units=nn.TransformerEncoderLayer, checkpoint=True)  # For rs.Run(..., engine=engine).
    """

    shard: Literal["full", "gradients"] = "full"
    units: type[nn.Module] | tuple[type[nn.Module], ...] | Callable[[nn.Module], bool] | None = None
    checkpoint: bool = False
    offload: bool = False
    gather_in_bf16: bool = False

    def __post_init__(self) -> None:
        _require_choice("FSDP.shard", self.shard, ("full", "gradients"))


@dataclass(frozen=True, kw_only=True)
class DeepSpeed:
    """Options of the engine that shards with DeepSpeed's ZeRO. It needs the "deepspeed" extra.

    Args:
        stage: 0 shards nothing, 1 the optimizer's state, 2 also the gradients, and 3 also the weights. By default
            the config's stage, or 2.
        offload: Keep and run the optimizer on the CPU, from stage 1 on. By default as in the config, or False.
        config: The path of a ds_config.json, or its contents. A value that contradicts the run's is an error.

    Example:
        >>> engine = rs.DeepSpeed(stage=3, config={"gradient_clipping": 1.0})  # For rs.Run(..., engine=engine).
    """

    stage: int | None = None
    offload: bool | None = None
    config: str | PathLike[str] | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        _require_choice("DeepSpeed.stage", self.stage, (None, 0, 1, 2, 3))


EngineOptions = DDP | Elastic | FSDP | DeepSpeed

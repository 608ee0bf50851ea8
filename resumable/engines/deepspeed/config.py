"""A user's ds_config.json: what goes on to DeepSpeed, what the run takes over, and what contradicts the run."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from resumable.engines.deepspeed.internals import library
from resumable.engines.options import DeepSpeed
from resumable.engines.precision import Precision
from resumable.engines.requests import Batching
from resumable.errors import ResumableError

_TAKEN_OVER = {
    *("optimizer", "scheduler", "gradient_clipping", "fp16", "bf16", "bfloat16", "torch_autocast"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
}
_PASSED_ON = {
    *("zero_optimization", "communication_data_type", "prescale_gradients", "gradient_predivide_factor"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "comms_logger", "dump_state"),
    *("activation_checkpointing", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
}
# These keep state, or hold weights in forms, that a bundle would miss.
_UNSUPPORTED_IN_ZERO = ("zenflow", "reflow", "zero_quantized", "mics", "legacy_stage1", "cpu_offload")
_LARGEST_BUCKET = 500_000_000


class Config:
    """A ds_config.json, checked against the run's own options.

    Args:
        options: The user's `rs.DeepSpeed`.
        precision: The run's precision, with which the config must agree.
    """

    def __init__(self, options: DeepSpeed, precision: Precision) -> None:
        given = _read(options.config)
        self._given = given
        unknown = [key for key, value in given.items() if key not in _TAKEN_OVER | _PASSED_ON and _is_on(value)]
        if unknown:
            raise ResumableError(
                f"The DeepSpeed config's {unknown[0]!r} is not supported. Remove it.", kind="deepspeed_unsupported"
            )
        zero = dict(given.get("zero_optimization", {}))
        self._zero = zero
        for key, value in zero.items():
            on_disk = key.startswith("offload_") and value.get("device") == "nvme"
            if on_disk or (key.startswith(_UNSUPPORTED_IN_ZERO) and _is_on(value)):
                raise ResumableError(
                    f"The DeepSpeed config's zero_optimization.{key} = {value} is not supported. Remove it.",
                    kind="deepspeed_unsupported",
                )
        self.stage = _agree("zero_optimization.stage", zero.get("stage"), "stage", options.stage, default=2)
        zero["stage"] = self.stage
        device = zero.get("offload_optimizer", {}).get("device")
        offloads = _agree("offload_optimizer", device and device == "cpu", "offload", options.offload, False)
        if offloads:
            if not self.stage:
                raise ResumableError(
                    "DeepSpeed offloads only from stage 1 on, but the stage is 0. Pass stage=1 or higher.",
                    kind="deepspeed_offload_stage",
                )
            zero["offload_optimizer"] = {**zero.get("offload_optimizer", {}), "device": "cpu"}
        self.offloads_optimizer = offloads
        self.accumulation = given.get("gradient_accumulation_steps", 1)
        self._check_precision(precision)
        self.make_optimizer = _optimizer(given["optimizer"]) if "optimizer" in given else None
        self.names = {"optimizer", "scheduler"} & given.keys()
        self.make_scheduler = _scheduler(given["scheduler"]) if "scheduler" in given else None

    def _check_precision(self, precision: Precision) -> None:
        sections = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16"}
        dtype = self._given.get("torch_autocast", {}).get("dtype", "")
        sections["torch_autocast"] = "bf16" if "bf" in dtype else "fp16"
        enabled = {key: self._given.get(key, {}).get("enabled") for key in sections}
        for key, name in sections.items():
            if enabled[key] and name != precision.name:
                _agree(f"{key}.enabled", name, "precision", precision.name)
            if enabled[key] is False and key == precision.name and not any(enabled.values()):
                raise ResumableError(
                    f"The DeepSpeed config turns {key} off, but the run's precision is {key!r}. "
                    f'Set {key}.enabled to "auto" in the config, or change precision=.',
                    kind="deepspeed_config_conflict",
                )
        if precision.is_scaled:
            fp16 = self._given.get("fp16", {})
            power = self._given.get("fp16", {}).get("initial_scale_power")
            _agree("fp16.loss_scale", fp16.get("loss_scale") or None, "loss_scale", "dynamic")
            _agree("fp16.initial_scale_power", power and 2.0**power, "LossScale.initial", precision.scale)
            _agree(
                "fp16.loss_scale_window", fp16.get("loss_scale_window"), "LossScale.growth_interval", precision.interval
            )

    def check_batching(self, batching: Batching, ranks: int) -> None:
        """Raise a ResumableError if the config's batch sizes contradict the run's on so many `ranks`."""
        size = batching.batch_size
        count = batching.micro_batches
        for key, ours, value in (
            ("train_micro_batch_size_per_gpu", "batch_size", size or "dynamic"),
            ("gradient_accumulation_steps", "micro_batches for each rank", count / ranks),
            ("train_batch_size", "batch_size x micro_batches", size * count if size else "dynamic"),
        ):
            _agree(key, self._given.get(key), ours, value)

    def clip_norm(self, given: float | None) -> float | None:
        """Return the norm to clip to, from the config or the `given` one, or None for no clipping."""
        return _agree("gradient_clipping", self._given.get("gradient_clipping"), "clip_norm", given) or None

    def settings(self) -> dict[str, Any]:
        """Return what a resumed run compares. DeepSpeed's schedulers keep their parameters out of their state."""
        settings: dict[str, Any] = {}
        if self.make_scheduler:
            settings["scheduler.params"] = self._given["scheduler"].get("params")
        clip_norm = self.clip_norm(None)
        if clip_norm:
            settings["clip_norm"] = clip_norm
        return settings

    def for_deepspeed(self, trainable: int) -> dict[str, Any]:
        """Return the config that DeepSpeed itself gets, for a model with so many `trainable` elements."""
        bucket = min(_LARGEST_BUCKET, max(trainable, 1 << 16) // 64 * 64 + 64)  # The default is allocated in full.
        return {
            **{key: value for key, value in self._given.items() if key in _PASSED_ON},
            "zero_optimization": {
                **{"reduce_bucket_size": bucket, "allgather_bucket_size": bucket, **self._zero},
                "compute_grad_norm": True,
                "round_robin_gradients": False,  # It moves parameters, and DeepSpeed's own map of them does not follow.
            },
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # A step ends when the run says so.
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def estimate(self, parameters: int, trainable: int, ranks: int) -> str:
        """Describe the memory that each rank needs. DeepSpeed's own estimate assumes 16-bit weights."""
        weights = 4 * parameters / (ranks if self.stage == 3 else 1)
        grads = 4 * trainable / (ranks if self.stage >= 2 else 1)
        optimizer = 12 * trainable / ranks if self.stage else 8 * trainable  # Two moments, and ZeRO's master weights.
        place = " (on the CPU)" if self.offloads_optimizer else ""
        return (
            f"ZeRO stage {self.stage} needs about {weights / 1e9:.3g} GB for weights, {grads / 1e9:.3g} GB for "
            f"gradients and {optimizer / 1e9:.3g} GB for Adam{place} on each rank, "
            "beside activations."
        )


def _read(source: Any) -> dict[str, Any]:
    try:
        is_path = not isinstance(source, Mapping | None)
        given = json.loads(Path(source).read_bytes()) if is_path else (source or {})
    except (OSError, ValueError) as error:
        raise ResumableError(
            f"The DeepSpeed config {source} cannot be read as JSON: {error}", kind="deepspeed_config_unreadable"
        ) from error
    if not isinstance(given, Mapping):
        raise ResumableError(
            f"The DeepSpeed config {source} must hold a JSON object.", kind="deepspeed_config_unreadable"
        )
    given = _without_auto(given)
    for key in ("zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "bfloat16", "torch_autocast"):
        if not isinstance(given.get(key, {}), dict):
            raise ResumableError(
                f"The DeepSpeed config's {key} must be a JSON object, not {given[key]!r}.",
                kind="deepspeed_config_unreadable",
            )
    return given


def _without_auto(section: Mapping[str, Any]) -> dict[str, Any]:
    """In configs written for Hugging Face's Trainer, "auto" leaves a value to the script."""
    kept = ((key, value) for key, value in section.items() if value not in ("auto", None))
    return {key: _without_auto(value) if isinstance(value, Mapping) else value for key, value in kept}


def _is_on(value: Any) -> bool:
    return bool(value.get("enabled", True) if isinstance(value, dict) else value) and value != -1


def _agree(key: str, theirs: Any, name: str, ours: Any, default: Any = None) -> Any:
    """Return the config's value (`theirs`), else the run's (`ours`), else `default`. Raises if the two differ."""
    if None not in (theirs, ours) and theirs != ours:
        raise ResumableError(
            f"The DeepSpeed config's {key} means {theirs!r}, but the run's {name} is {ours!r}. "
            'Make them agree, or set it to "auto" in the config.',
            kind="deepspeed_config_conflict",
        )
    return next((value for value in (theirs, ours) if value is not None), default)


def _optimizer(section: dict[str, Any]) -> Callable[[nn.Module], Optimizer] | None:
    """torch's, with DeepSpeed's defaults. One whose rate is "auto" is left to the script."""
    name = section.get("type", "")
    params = dict(section.get("params", {}))
    if "lr" not in params:
        return None
    if name.lower() in ("adam", "adamw"):
        name = "AdamW" if params.pop("adam_w_mode", True) or name.lower() == "adamw" else "Adam"
        if not params.pop("torch_adam", False):
            params = {"weight_decay": 0.0, **params}
    kinds = {known.lower(): kind for known, kind in vars(torch.optim).items() if isinstance(kind, type)}
    if name.lower() not in kinds:
        raise ResumableError(
            f"The DeepSpeed config's optimizer {name!r} is not one of torch's. Pass optimizer= instead.",
            kind="deepspeed_optimizer",
        )
    params = {key: tuple(value) if isinstance(value, list) else value for key, value in params.items()}
    return lambda model: _built("optimizer", kinds[name.lower()], model.parameters(), params)


def _scheduler(section: dict[str, Any]) -> Callable[[Optimizer], Any] | None:
    def make(optimizer: Optimizer) -> Any:
        schedules = library().runtime.lr_schedules
        if section.get("type") not in schedules.VALID_LR_SCHEDULES:
            raise ResumableError(
                f"The DeepSpeed config's scheduler is one of {schedules.VALID_LR_SCHEDULES}, "
                f"but its type is {section.get('type')!r}.",
                kind="deepspeed_scheduler",
            )
        return _built("scheduler", getattr(schedules, section["type"]), optimizer, section["params"])

    return make if section.get("params") else None


def _built(what: str, kind: Any, first: Any, params: dict[str, Any]) -> Any:
    try:
        return kind(first, **params)
    except TypeError as error:
        raise ResumableError(
            f"The DeepSpeed config's {what}.params do not fit: {error}", kind="deepspeed_params"
        ) from error

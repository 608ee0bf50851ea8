"""The one place that calls DeepSpeed, and that relies on its private attributes. The conformance tests guard it."""

import copy
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from resumable.distributed.process_group import World
from resumable.engines import gradients
from resumable.errors import ResumableError
from resumable.storage.bundle.pieces import Shard

VERSIONS = "0.20."

# Gets the whole gradient's norm, and this rank's range of the gradients of some parameters.
StepBlock = Callable[[float, dict[torch.Tensor, torch.Tensor]], None]


def library(device: torch.device | None = None) -> Any:
    """Import DeepSpeed for `device`, check its version, and return the module."""
    if device:
        os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        import deepspeed
    except ImportError as error:
        raise ResumableError(
            'DeepSpeed is not installed. Install resumable with its "deepspeed" extra.', kind="missing_package"
        ) from error
    if not deepspeed.__version__.startswith(VERSIONS):
        raise ResumableError(
            f"This release works with DeepSpeed {VERSIONS}x, and {deepspeed.__version__} is installed. "
            f'Run: pip install "deepspeed=={VERSIONS}*"',
            kind="deepspeed_version",
        )
    # Building this operator takes half a minute, and a kill meanwhile leaves a lock that never goes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def _keep_inputs_apart(backend: Any) -> None:
    """Make stage 3's sums right for ranks that share a GPU.

    Over gloo, DeepSpeed works on host copies, and then copies the input back after the output. In stage 3 the output is
    a part of the input, so each rank would be left with its own gradient in place of the sum.
    """

    def reduce_scatter_tensor(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return type(backend).reduce_scatter_tensor(backend, output_tensor, input_tensor.clone(), **options)

    backend.reduce_scatter_tensor = reduce_scatter_tensor


class _StandIn(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It gives it flat ranges to step, and this passes the call on."""

    on_step: Callable[[list[torch.Tensor]], None]

    def step(self, closure: Any = None) -> Any:
        """Hand the tensors that DeepSpeed wants stepped to `on_step`."""
        self.on_step([tensor for group in self.param_groups for tensor in group["params"]])


class Zero:
    """A model under DeepSpeed's ZeRO.

    Args:
        model: It is sharded in place.
        trained: The parameters that the optimizer steps.
        config: From `Config.for_deepspeed`.
        world: The ranks of this run.
    """

    def __init__(self, model: nn.Module, trained: list[nn.Parameter], config: dict[str, Any], world: World) -> None:
        deepspeed = library(world.device)
        self._stage = config["zero_optimization"]["stage"]
        self._rank = world.rank
        self._trained = trained
        self._shapes = {parameter: tuple(parameter.shape) for parameter in model.parameters()}
        # DeepSpeed takes it for the device's number, which it is not where a scheduler shows each task one GPU.
        if world.device.index is not None or "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = str(world.device.index or 0)
        deepspeed.init_distributed(str(torch.distributed.get_backend()), dist_init_required=False, verbose=False)
        if world.backend == "gloo" and world.device.type != "cpu":
            _keep_inputs_apart(deepspeed.comm.comm.cdb)
        try:
            deepspeed.runtime.zero.config.get_zero_config(copy.deepcopy(config))
        except ValueError as error:
            raise ResumableError(
                f"DeepSpeed refuses the config's zero_optimization: {error}", kind="deepspeed_refuses_config"
            ) from error
        if self._stage == 3:  # One parameter at a time, where `initialize` would first move them all to the device.
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=trained[0].dtype)
            for buffer in model.buffers():
                buffer.data = buffer.to(world.device)
        self._stand_in = _StandIn(trained, {"lr": 0.0})
        self._engine = deepspeed.initialize(model=model, optimizer=self._stand_in, config=config)[0]
        self._optimizer = self._engine.optimizer
        # For each flat tensor that DeepSpeed steps, and each parameter in it: (offset there, start, count).
        self._blocks: dict[torch.Tensor, dict[torch.Tensor, tuple[int, int, int]]] = {}
        self._flats: dict[torch.Tensor, torch.Tensor] = {}
        if self._stage:
            for parameter in trained:
                flat, offset, start, count = self._locate(parameter)
                self._flats[parameter] = flat
                self._blocks.setdefault(flat, {})[parameter] = (offset, start, count)

    @property
    def blocks(self) -> int:
        """How many flat tensors DeepSpeed steps on this rank."""
        return len(self._blocks)

    def _locate(self, parameter: Any) -> tuple[torch.Tensor, int, int, int]:
        """Return the flat tensor with this rank's range, its offset there, its start in `parameter`, and its length."""
        if self._stage == 3:
            block, offset, _ = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
            return self._optimizer.fp32_partitioned_groups_flat[block], offset, *self._range_at_stage_3(parameter)
        (flat,) = self._optimizer.single_partition_of_fp32_groups
        if (mapping := parameter._hp_mapping) is None:
            return flat, 0, 0, 0
        there = mapping.hp_fragment_address
        here = mapping.lp_fragment_address
        return flat, int(there.start), int(here.start), int(here.numel)

    def _range_at_stage_3(self, parameter: Any) -> tuple[int, int]:
        size = parameter.ds_tensor.numel()  # With the padding that makes the ranks' equal.
        start = min(size * self._rank, parameter.ds_numel)
        return start, min(size, parameter.ds_numel - start)

    def shard(self, parameter: Any) -> Shard:
        """This rank's range of the master weights."""
        if parameter in self._flats:
            offset, start, count = self._blocks[self._flats[parameter]][parameter]
            shard = Shard(self._flats[parameter].detach()[offset : offset + count], start, self._shapes[parameter])
            working = parameter.ds_tensor[:count] if self._stage == 3 else shard.of(parameter.detach())
            if not torch.equal(working.to(shard.tensor).nan_to_num(), shard.tensor.nan_to_num()):
                raise ResumableError(
                    "Under this zero_optimization, DeepSpeed lays out its weights in an unknown way. "
                    "Remove the config's zero_optimization options other than stage, or use another engine.",
                    kind="deepspeed_layout",
                )
            return shard
        if self._stage == 3:
            start, count = self._range_at_stage_3(parameter)
            return Shard(parameter.ds_tensor.detach()[:count], start, self._shapes[parameter])
        return Shard(parameter.detach().view(-1), 0, self._shapes[parameter])

    def is_replicated(self, parameter: torch.Tensor) -> bool:
        """Return whether every rank holds all of `parameter`."""
        return self._stage < 3 and parameter not in self._flats

    def backward(self, loss: torch.Tensor) -> None:
        """Run DeepSpeed's backward pass."""
        # The user calls the plain model, so that all of it stays in reach. This is what the engine's forward would add.
        if self._stage:
            self._optimizer.clear_backward_seen_flag()
        loss.register_hook(lambda grad: self._engine._backward_prologue())
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, step_block: StepBlock) -> None:
        """Finish the sum, call `step_block` unless that is not finite, and pass the new weights round."""

        def whole(parameters: list[torch.Tensor]) -> None:
            grads = {p: p.grad.view(-1) for p in parameters if p.grad is not None}
            step_block(float(gradients.norm(list(grads.values()))), grads)

        def ranges(flats: list[Any]) -> None:
            grads = {}
            for flat in flats:
                for parameter, (offset, _, count) in self._blocks[flat].items():
                    grads[parameter] = flat.grad[offset : offset + count]
            step_block(float(self._optimizer._global_grad_norm), grads)

        self._stand_in.on_step = ranges if self._stage else whole
        self._engine.step()

    def spread_weights(self) -> None:
        """Copy the master weights to every rank's working weights."""
        if self._stage == 3:
            self._optimizer._partition_all_parameters()
            for block in range(len(self._optimizer.fp32_partitioned_groups_flat)):
                self._optimizer._reassign_or_swap_out_partitioned_parameters(block)
            if small := self._optimizer.persistent_parameters:
                small[0].all_gather(small)
        elif self._stage:
            self._optimizer.update_lp_params()

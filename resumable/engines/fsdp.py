"""The engine that shards with torch's FSDP2 (`fully_shard`)."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from resumable.devices.numbers import Number, as_tensor
from resumable.devices.traits import has_streams
from resumable.distributed.process_group import World
from resumable.engines import gradients
from resumable.engines.options import FSDP
from resumable.engines.precision import Precision
from resumable.engines.requests import Apply, Decide
from resumable.engines.sharded import ShardedEngine
from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import ModelState, plain_name
from resumable.lifecycle.state.optimizer_state import parameters_of
from resumable.storage.bundle.pieces import Shard


def _is_batch_norm(module: nn.Module) -> bool:
    return hasattr(module, "running_mean")


def _checkpoint_contexts(unit: nn.Module) -> tuple[Any, Any]:
    return contextlib.nullcontext(), _on_spare_buffers(unit)


@contextlib.contextmanager
def _on_spare_buffers(unit: nn.Module) -> Iterator[None]:
    """A pass that is only computed again must not count again in running statistics."""
    originals = [(module._buffers, dict(module._buffers)) for module in unit.modules()]
    for buffers, original in originals:
        buffers.update({name: buffer.clone() for name, buffer in original.items() if buffer is not None})
    try:
        yield
    finally:
        for buffers, original in originals:
            buffers.update(original)


class FSDPEngine(ShardedEngine):
    """Shards each parameter by rows. A "unit" is a module whose weights are gathered together."""

    name = "fsdp"

    def __init__(self, world: World, precision: Precision, options: FSDP) -> None:
        if options.gather_in_bf16 and precision.name != "bf16":
            raise ResumableError(
                f'gather_in_bf16 needs precision="bf16", not {precision.name!r}.', kind="gather_needs_bf16"
            )
        super().__init__(world, precision)
        if options.gather_in_bf16:
            self.name += ", gathered in bf16"
        self._options = options
        self._mesh = init_device_mesh(world.device.type, (world.size,))
        self._sharded: dict[torch.Tensor, Any] = {}  # For each fragment, FSDP's parameter.
        self._units: list[FSDPModule] = []
        self._intercepted: set[torch.Tensor] = set()
        # For each unit that has run, the fragments of its working parameters that have been frozen so far.
        self._frozen: dict[nn.Module, dict[torch.Tensor, torch.Tensor]] = {}

    @property
    def _fragments_device(self) -> torch.device:
        return torch.device("cpu") if self._options.offload else self.world.device

    def _shard(self, state: ModelState, optimizers: Sequence[Optimizer]) -> None:
        options = self._options
        model = state.model
        for name, parameter in state.parameters().items():
            if not parameter.ndim:
                raise ResumableError(
                    f"FSDP cannot shard {name}, which has no dimensions. Give it the shape (1,).",
                    kind="scalar_parameter",
                )
        half = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        pinned = has_streams(self.world.device)
        policies: dict[str, Any] = {
            "mesh": self._mesh,
            "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if options.offload else OffloadPolicy(),
        }
        for path, unit in reversed(self._choose_units(model)):  # Children first.
            # Running statistics are fp32, and the weights beside them must be too.
            in_bf16 = options.gather_in_bf16 and not _is_batch_norm(unit)
            policies["mp_policy"] = half if in_bf16 else MixedPrecisionPolicy()
            if options.checkpoint and unit is not model:
                contexts = functools.partial(_checkpoint_contexts, unit)
                unit.forward = functools.partial(checkpoint, unit.forward, use_reentrant=False, context_fn=contexts)
            # The root is needed again as soon as its forward pass ends.
            reshard = options.shard == "full" and unit is not model
            sharded_unit = fully_shard(unit, reshard_after_forward=reshard, **policies)
            self._units.append(sharded_unit)
            sharded_unit.set_reduce_scatter_unused_params(True)  # Ranks may use different parameters.
            unit.register_forward_pre_hook(functools.partial(self._see_gathered, state, path))
        state.hold(self._ranges(state), replicated=set())
        self._sharded |= {state.fragments[name]: parameter for name, parameter in state.parameters().items()}

    def _choose_units(self, model: nn.Module) -> list[tuple[str, nn.Module]]:
        """Return the units with their paths, parents first. The model itself is always one."""
        wanted: Any = self._options.units
        members = {member for module in model.modules() if isinstance(module, nn.ModuleList) for member in module}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

        def is_unit(module: nn.Module) -> bool:
            if wanted is None:
                chosen = module in members and type(module).forward is not nn.Module.forward
            elif isinstance(wanted, type | tuple):
                chosen = isinstance(module, wanted)
            else:
                chosen = wanted(module)
            chosen = chosen or (self._options.gather_in_bf16 and _is_batch_norm(module))
            # Tied weights must be gathered by one unit, which is then a larger one.
            inside = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
            return bool(chosen and inside) and all(uses[parameter] == count for parameter, count in inside.items())

        units = [(path, module) for path, module in model.named_modules() if module is model or is_unit(module)]
        # Of several models, only the first must have such a module.
        if wanted is not None and len(units) == len(self.models.states) == 1 and not is_unit(model):
            raise ResumableError(
                f"units={wanted!r} matches no module of the model that has parameters of its own. "
                "Name the class of the model's blocks, or leave units out.",
                kind="no_units",
            )
        return units

    def _ranges(self, state: ModelState) -> dict[str, Shard]:
        """Return this rank's range of each parameter, by name."""
        shards = {}
        for name, parameter in state.parameters().items():
            local = cast(DTensor, parameter.detach()).to_local()
            rows = parameter.shape[0]
            row_size = math.prod(parameter.shape[1:])
            rows_per_rank = (rows + self.world.size - 1) // self.world.size  # Rounded up, as FSDP does.
            first_row = min(rows, rows_per_rank * self.world.rank)
            shards[name] = Shard(local.view(-1), first_row * row_size, tuple(parameter.shape))
        return shards

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # As FSDP's own hooks are.
    def _see_gathered(self, state: ModelState, path: str, unit: nn.Module, inputs: Any) -> None:
        """FSDP makes a working parameter when it first gathers it, and keeps the object from then on."""
        if unit not in self._frozen:
            self._frozen[unit] = {
                parameter: state.fragments[state.aliases[plain_name(name)]]
                for name, parameter in unit.named_parameters(path)
                if not isinstance(parameter, DTensor)
            }
        frozen = self._frozen[unit]
        for parameter in [parameter for parameter in frozen if parameter.requires_grad]:
            fragment = frozen.pop(parameter)
            if parameter not in self._intercepted:  # A parent sees the parameters of a child that is still gathered.
                self._intercepted.add(parameter)
                self._intercept(parameter, fragment)

    def _backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _reduce(self, optimizers: Sequence[Optimizer], decide: Decide, apply: Apply) -> None:
        self._free_gathered()
        used = {optimizer: self._used_anywhere(optimizer) for optimizer in optimizers}
        for fragments in used.values():
            for fragment in fragments:
                fragment.grad = self._sharded[fragment].grad.to_local().view(-1)
        grads = {optimizer: [f.grad for f in fragments if f.grad is not None] for optimizer, fragments in used.items()}
        own_norms = torch.stack([as_tensor(gradients.norm(each), self.world.device) for each in grads.values()])
        squares = self.world.readout.start(self.world.add_up_on_device(own_norms.square())).tensor().tolist()
        norms = {optimizer: self._unit * math.sqrt(square) for optimizer, square in zip(grads, squares, strict=True)}
        factors = decide(norms)
        for optimizer, factor in factors.items():
            gradients.multiply(grads[optimizer], factor * self._unit)
        if factors:
            apply(list(factors))

    def _used_anywhere(self, optimizer: Optimizer) -> list[torch.Tensor]:
        """Return the optimizer's fragments whose parameter got a gradient on any rank."""
        fragments = parameters_of(optimizer)
        counts = self.world.add_up([fragment in self._used for fragment in fragments])
        return [fragment for fragment, count in zip(fragments, counts, strict=True) if count]

    def _norms_of_all_shards(self, own: Number) -> torch.Tensor:
        return self.world.share_on_device(own)

    def clear(self, optimizer: Optimizer) -> None:
        """Forget this optimizer's gradient, on the fragments and on FSDP's own parameters."""
        super().clear(optimizer)
        for fragment in parameters_of(optimizer):
            self._sharded[fragment].grad = None

    def _free_gathered(self) -> None:
        """A forward pass without a backward leaves weights gathered, which an update would make stale."""
        for unit in self._units:
            unit.reshard()

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Evaluate, and afterwards free the weights that were gathered for it."""
        with super().evaluating(model), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._free_gathered)
            yield

    def settle(self) -> None:
        """Free the gathered weights, and make the ranks agree on the buffers."""
        self._free_gathered()
        super().settle()

    def roll_back(self) -> None:
        """Free the gathered weights, and undo this step."""
        self._free_gathered()
        super().roll_back()

    def spread_weights(self) -> None:
        """Free the gathered weights, so that the next forward pass gathers the new ones."""
        self._free_gathered()

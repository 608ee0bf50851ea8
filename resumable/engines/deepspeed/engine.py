"""DeepSpeed's ZeRO, which shards and sums. Scaling, clipping, skipping and the schedule are the run's, as elsewhere."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from resumable.devices.numbers import Number
from resumable.distributed.process_group import World, agreed
from resumable.distributed.seeding import preserved
from resumable.engines import gradients
from resumable.engines.base import Engine
from resumable.engines.deepspeed.config import Config
from resumable.engines.deepspeed.internals import Zero
from resumable.engines.meta_device import InitialValues
from resumable.engines.options import DeepSpeed
from resumable.engines.precision import Precision
from resumable.engines.requests import Apply, Batching, Decide, MakeOptimizers
from resumable.engines.sharded import ShardedEngine
from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import ModelState
from resumable.lifecycle.state.optimizer_state import parameters_of
from resumable.samplers import derive_key


class DeepSpeedEngine(ShardedEngine):
    """Trains one optimizer's parameters with ZeRO, at any stage."""

    def __init__(self, world: World, precision: Precision, options: DeepSpeed) -> None:
        self._config = Config(options, precision)
        super().__init__(world, precision)
        self.name = f"deepspeed stage {self._config.stage}"
        self.make_optimizer = self._config.make_optimizer
        self.make_scheduler = self._config.make_scheduler
        self.configured = self._config.names
        self._zero: Zero | None = None
        self._has_gradients = False
        self._arrivals: list[int] = []  # The numbers of the parameters, in the order in which their gradients came.
        self._numbers: dict[torch.Tensor, int] = {}  # By fragment.
        self._linear = torch.nn.functional.linear
        self._local_rank = os.environ.get("LOCAL_RANK")
        self.shows_gradients = self._config.stage < 2

    @property
    def _fragments_device(self) -> torch.device:
        return torch.device("cpu") if self._config.offloads_optimizer else self.world.device

    def close(self) -> None:
        """Put back torch's own `linear`, and the launcher's LOCAL_RANK."""
        # Stage 3 puts in a function of its own for good, with which a later run in this process would round otherwise.
        torch.nn.functional.linear = self._linear
        if self._local_rank is None:
            os.environ.pop("LOCAL_RANK", None)
        else:
            os.environ["LOCAL_RANK"] = self._local_rank

    def _place(
        self, state: ModelState, initial: InitialValues, make_optimizers: MakeOptimizers
    ) -> dict[str, Optimizer]:
        optimizers = make_optimizers(state.model)
        if len(self.models.optimizers) + len(optimizers) > 1:
            raise ResumableError(
                "DeepSpeed takes one optimizer. Use parameter groups, or another engine.",
                kind="deepspeed_one_optimizer",
            )
        if not optimizers:  # A model without one, such as a teacher, stays whole.
            return Engine._place(self, state, initial, lambda model: optimizers)
        return super()._place(state, initial, lambda model: optimizers)

    def _shard(self, state: ModelState, optimizers: Sequence[Optimizer]) -> None:
        if self._config.stage == 3 and any(hasattr(module, "_orig_mod") for module in state.model.modules()):
            raise ResumableError(
                "ZeRO stage 3 cannot take a compiled model. Leave out torch.compile, or use FSDP.",
                kind="deepspeed_compiled",
            )
        stepped = set(parameters_of(optimizers[0]))
        parameters = state.parameters()
        self._trained = {name: p for name, p in parameters.items() if p.requires_grad and p in stepped}
        if not self._trained:
            raise ResumableError(
                "The optimizer has no trainable parameter. Set requires_grad=True on at least one of its parameters.",
                kind="nothing_to_train",
            )
        self._state = state
        counts = state.counts()
        self._frozen = [p for p in parameters.values() if p in stepped and not p.requires_grad]
        self.setup_notes.append(self._config.estimate(counts["parameters"], counts["trainable"], self.world.size))
        with preserved(self.world.device):
            config = self._config.for_deepspeed(counts["trainable"])
            self._zero = Zero(state.model, list(self._trained.values()), config, self.world)
        shards = {name: self._zero.shard(parameter) for name, parameter in parameters.items()}
        state.hold(shards, replicated={name for name, p in parameters.items() if self._zero.is_replicated(p)})
        self._numbers = {state.fragments[name]: number for number, name in enumerate(self._trained)}
        for name, parameter in self._trained.items():
            self._intercept(parameter, state.fragments[name])

    def _adjust(self, fragment: torch.Tensor, grad: torch.Tensor) -> torch.Tensor | None:
        self._arrivals.append(self._numbers[fragment])
        return super()._adjust(fragment, grad)

    def _agree_on_use(self, optimizer: Optimizer) -> set[torch.Tensor]:
        """Return the fragments that got a gradient on any rank. The same collective checks the order of arrivals.

        ZeRO sums whatever arrives in the same place on each rank, and would mix up parameters without an error.
        """
        keys = [0.0] * self.world.size
        keys[self.world.rank] = derive_key(str(self._arrivals)) >> 11  # 53 bits, which a float holds exactly.
        self._arrivals = []
        fragments = parameters_of(optimizer)
        totals = self.world.add_up([*keys, *(fragment in self._used for fragment in fragments)])
        keys = totals[: self.world.size]
        counts = totals[self.world.size :]
        if self._config.stage and len(set(keys)) > 1:
            raise agreed(
                ResumableError(
                    'ZeRO needs all ranks to use the same parameters. Use engine="ddp" or stage 0.',
                    kind="deepspeed_unequal_use",
                )
            )
        return {fragment for fragment, count in zip(fragments, counts, strict=True) if count}

    def settings(self) -> dict[str, Any]:
        """Return the config's values that a resumed run compares with the saved ones."""
        return self._config.settings()

    def default_micro_batches(self) -> int:
        """Return the config's gradient_accumulation_steps for each rank."""
        return self._config.accumulation * self.world.size

    def clip_norm(self, given: float | None) -> float | None:
        """Return `given` or the config's gradient_clipping, which must not contradict each other."""
        return self._config.clip_norm(given)

    @contextlib.contextmanager
    def training(self, batching: Batching) -> Iterator[None]:
        """Check the config's batch sizes against the run's, then surround the loop."""
        self.world.together(lambda: self._config.check_batching(batching, self.world.size))
        with super().training(batching):
            yield

    def _backward(self, loss: torch.Tensor) -> None:
        assert self._zero
        if any(p.requires_grad for p in self._frozen) or not all(p.requires_grad for p in self._trained.values()):
            raise agreed(
                ResumableError(
                    "DeepSpeed fixes what is frozen when it starts. Use another engine to change it.",
                    kind="deepspeed_frozen_changed",
                )
            )
        self._has_gradients = True
        self._zero.backward(loss)

    def _reduce(self, optimizers: Sequence[Optimizer], decide: Decide, apply: Apply) -> None:
        (optimizer,) = optimizers
        if not self._has_gradients:
            decide({optimizer: 0.0})
            return
        assert self._zero
        used = self._agree_on_use(optimizer)
        factors: list[float | None] = []  # Gets one entry, as only the first block calls `decide`.

        def step(norm: float, grads: dict[torch.Tensor, torch.Tensor]) -> None:
            """For each block of parameters that DeepSpeed steps at once."""
            if not factors:
                factors.append(decide({optimizer: self._unit * norm}).get(optimizer))
            if factors[0] is not None:
                fragments = {self._state.fragments[name]: grads[p] for name, p in self._trained.items() if p in grads}
                gradients.multiply(list(fragments.values()), factors[0] * self._unit)
                for fragment, grad in fragments.items():
                    fragment.grad = grad if fragment in used else None
                apply([optimizer])
                optimizer.zero_grad()

        self._has_gradients = False
        self._zero.step(step)
        if not factors:  # DeepSpeed has found the gradient not finite, and dropped it.
            decide({optimizer: math.inf})

    def _norms_of_all_shards(self, own: Number) -> torch.Tensor:
        if self._zero and self._zero.blocks > 1:
            raise agreed(
                ResumableError(
                    "Clipping by this norm needs a sub_group_size that holds a rank's whole share. "
                    "Raise zero_optimization.sub_group_size in the config, or clip by the 2-norm.",
                    kind="deepspeed_clip_blocks",
                )
            )
        return self.world.share_on_device(own) if self._config.stage else super()._norms_of_all_shards(own)

    def clear(self, optimizer: Optimizer) -> None:
        """Forget the gradient. DeepSpeed drops its own in a step that changes nothing."""
        if self._has_gradients and self._zero:
            self._has_gradients = False
            self._zero.step(lambda norm, grads: None)
        super().clear(optimizer)

    def spread_weights(self) -> None:
        """Copy the master weights to every rank's working weights."""
        if self._zero:
            self._zero.spread_weights()

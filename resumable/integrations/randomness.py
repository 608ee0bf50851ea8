"""The random numbers of a protected script, which may have seeded some generators itself."""

import random
from typing import Any

import numpy as np
import torch

from resumable.data.passes import PassKeys
from resumable.distributed.process_group import World
from resumable.distributed.seeding import Seeds, outer_seed, seed_all
from resumable.integrations.options import ProtectOptions
from resumable.objects.generators import NUMPY_GLOBAL
from resumable.samplers import derive_key, whole_number
from resumable.storage.plain_values import plain_value


def seed_for_building(options: ProtectOptions) -> None:
    """Seed the generators that the script has not, so that each start splits the data and builds the model alike.

    With a seed among the `options`, seed them all.
    """
    given = options.get("seed")
    seed = _seed_in(options.get("config")) if given is None else whole_number("seed", given, 0)
    scripts_seed = outer_seed()
    seeds = Seeds.choose(seed or scripts_seed or 0, plain_value(options.get("seeds") or {}))
    key = derive_key(seeds.init, "init")
    seeds_all = given is not None or bool(options.get("seeds"))
    has_seeded_numpy = NUMPY_GLOBAL._bit_generator.seed_seq is None
    # `random` does not show whether it has been seeded. A script that seeds the other two will have.
    has_seeded_python = scripts_seed is not None and (
        has_seeded_numpy or random.getstate() == random.Random(scripts_seed).getstate()
    )
    if seeds_all or not has_seeded_python:
        random.seed(key)
    if seeds_all or not has_seeded_numpy:
        np.random.seed(key >> 32)
    if seeds_all or scripts_seed is None:
        torch.manual_seed(key)


def _seed_in(config: Any) -> int | None:
    values = plain_value(config)
    seed = values.get("seed") if isinstance(values, dict) else None
    return seed if type(seed) is int and seed >= 0 else None


def differs_by_rank(world: World) -> bool:
    """Whether the script wants other random numbers on each rank of the `world`. Every rank calls it.

    One that gives all ranks the same seed may count on their drawing the same.
    """
    seeds = world.gather(outer_seed())
    return None in seeds or len(set(seeds)) > 1


class Keys:
    """Keys the generators by a place in the script's loops.

    Args:
        seeds: The run's.
        world: The ranks.
        is_per_rank: Whether each rank gets other numbers.

    Attributes:
        draws: How many items the script has taken with `next` since the last `seed`.
    """

    def __init__(self, seeds: Seeds, world: World, is_per_rank: bool) -> None:
        self._seeds = seeds
        self._world = world
        self._rank = world.rank if is_per_rank else 0
        self._place: tuple[Any, ...] = ()
        self.draws = 0

    def seed(self, *place: Any) -> None:
        """Key the global generators for the script's code at a `place`."""
        self._place = place
        self.draws = 0
        seed_all(self._world.device, self._seeds.dropout, "script", self._rank, *place)

    def seed_after_draw(self) -> None:
        """Key them anew after the script has taken an item with `next`, as reading may leave them in any state."""
        self.draws += 1
        seed_all(self._world.device, self._seeds.dropout, "script", self._rank, *self._place, "draw", self.draws)

    def of_side_pass(self) -> PassKeys:
        """The keys for a pass that the script begins now, to read with `next`."""
        return self.of_pass("side", *self._place, self.draws)

    def of_pass(self, *place: Any) -> PassKeys:
        """The keys for the pass over some data that begins at a `place`."""
        return PassKeys(
            order=derive_key(self._seeds.order, "order", self._rank, *place),
            augment=derive_key(self._seeds.augment, "augment", self._world.rank, *place),
        )

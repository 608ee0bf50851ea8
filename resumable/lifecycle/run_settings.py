"""The settings that a run has from its launch: its seeds and its config, and which of them may change."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resumable.distributed.process_group import World
from resumable.distributed.seeding import Seeds, manual_seed, outer_seed
from resumable.lifecycle.check_plan import is_checking
from resumable.lifecycle.compatibility import Permission, changed_settings
from resumable.lifecycle.config import Config, inside_objects
from resumable.lifecycle.options import LaunchOptions
from resumable.lifecycle.reproduction_guide import ReproductionGuide
from resumable.samplers import derive_key, whole_number
from resumable.storage.plain_values import Settings, plain_value
from resumable.storage.secrets import Redactor


class RunSettings:
    """Knows the run's seed, its config, and the changes that the user has permitted.

    Args:
        path: The run's folder.
        world: The ranks. Every rank makes one.
        launch: What the user has given.
        own: Settings of the client's that are known from the launch, such as the precision.
        guide: If the run is being reproduced, it hears of each change, and none is refused.
    """

    def __init__(
        self, path: Path, world: World, launch: LaunchOptions, own: Settings, guide: ReproductionGuide | None
    ) -> None:
        self.redactor = Redactor(launch.storage_options)
        self._config = Config(launch.config, path, self.redactor)
        self._launch = launch
        self._own = own
        self._free = self._config.free_keys()

        may_change = [launch.may_change] if isinstance(launch.may_change, str) else list(launch.may_change or ())
        if is_checking(path):
            may_change.append("data")  # A check should find where changed data leads, and not be refused at the door.
        self.permission = Permission(may_change, guide.report_changes if guide else None)

        outer = outer_seed()
        if launch.seed is None:
            # Many scripts add the rank to their seed, which a run does not need.
            seed, source = world.on_first(lambda: _seed_of_script(self._config.settings.get("config.seed"), outer))
            self._seed_note = f"The run's seed is {seed}, from {source}." if source else None
            self._seed_from_script = seed if source else None
        else:
            seed = whole_number("seed", launch.seed, 0)
            self._seed_note = None
            self._seed_from_script = None
        self._use_seed(seed)

    @property
    def values(self) -> Settings:
        """The seeds, the client's own settings and the config."""
        return {**self.seeds.settings(self.seed), **self._own, **self._config.settings}

    @property
    def incidental(self) -> list[str]:
        """The keys that do not set two runs apart. An engine or a config file may, although it is free to change."""
        return sorted(key for key in self._free if key.rpartition(".")[2] not in ("config", "engine"))

    def follow(self, saved: Settings) -> None:
        """Keep the seed in the run's `saved` settings, unless the script gives `seed=` or asks for a change.

        A seed that a script draws anew at each launch must not stop its own resume.
        """
        if "seed" not in saved or self._launch.seed is not None or self.permission.covers("seed"):
            return
        self._seed_note = None
        if self._seed_from_script not in (None, saved["seed"]):
            self._seed_note = (
                f"The run keeps its seed {saved['seed']}, although the script now sets {self._seed_from_script}."
            )
        self._use_seed(saved["seed"])

    def seed_notes(self, is_first_start: bool) -> list[str]:
        """Say where the seed came from, and at `is_first_start` whether the script has set another inside the run."""
        notes = [self._seed_note] if self._seed_note else []
        inner = manual_seed()
        if is_first_start and self._launch.seed is None and inner not in (None, self.seed):
            notes.append(
                f"torch.manual_seed({inner}) inside the run does not reach the data's order, augmentation or dropout, "
                f"which have the seed {self.seed}. To give it to them too, pass Run(seed={inner})."
            )
        return notes

    def from_user(self, values: Mapping[str, Any]) -> Settings:
        """Turn further `values` of the user's into settings, without their secrets."""
        return self.redactor.value(plain_value(values)) | self.redactor.value(inside_objects("", values))

    def learn_options(self, options: Mapping[str, list[Any]]) -> None:
        """Learn by name which values the run's `options` have, as a config's nested key with such a value is free."""
        resume = self._launch.resume
        from_launch: dict[str, list[Any]] = {
            "resume": [resume] if resume else [False, None],
            "time_limit": [self._launch.time_limit],
        }
        from_launch["max_bad_samples"] = [self._launch.max_bad_samples]
        self._free = self._config.free_keys(defaultdict(list, {**from_launch, **options}))

    def check_early(self, saved: Settings) -> None:
        """Refuse now what differs from `saved` already, so that nobody waits for their data only to be refused."""
        self.follow(saved)
        present = self.values
        known = {key: value for key, value in saved.items() if key in present or key.startswith(("config.", "seeds."))}
        if saved:
            self.permission.require(self.changes(known, present))

    def changes(self, saved: Settings, present: Settings) -> dict[str, str]:
        """Describe each difference between `saved` and `present` that is not free."""
        return changed_settings(saved, present, self._free, self.redactor)

    def _use_seed(self, seed: int) -> None:
        self.seed = seed
        self.seeds = Seeds.choose(seed, plain_value({} if self._launch.seeds is None else self._launch.seeds))


def _seed_of_script(in_config: Any, outer: int | None) -> tuple[int, str | None]:
    """The seed of a run that was given none, and where it came from."""
    if type(in_config) is not int or in_config < 0:
        return (0, None) if outer is None else (outer, "torch.manual_seed")
    if outer in (None, in_config):
        return in_config, "the config's seed"
    # Either may be the one that the user varies.
    both = derive_key("seed", in_config, str(outer)) % 2**31
    return both, f"both the config's seed {in_config} and torch.manual_seed({outer}). Pass seed= to choose"

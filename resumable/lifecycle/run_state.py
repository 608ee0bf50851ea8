"""All the state of a run as one thing: its providers together, to compare, restore and capture."""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from resumable.distributed.process_group import World, agreed
from resumable.errors import ResumableError
from resumable.history.progress import Progress
from resumable.lifecycle import own_state
from resumable.lifecycle.run_settings import RunSettings
from resumable.lifecycle.settings import INSIDE
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import digest
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, RankCopy, State, StateProvider


class RunState:
    """The providers of a run's state, in the order in which they are restored.

    Args:
        world: The ranks.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._providers: dict[str, StateProvider] = {}

    def register(self, name: str, provider: StateProvider) -> None:
        """Add a `provider`. It replaces one of the same `name`, as a script may try again after a refusal."""
        self._providers[name] = provider

    def settings(self) -> Settings:
        """Every provider's settings."""
        return {key: value for provider in self._providers.values() for key, value in provider.settings().items()}

    def describe(self) -> dict[str, Any]:
        """Every provider's description."""
        return {key: value for provider in self._providers.values() for key, value in provider.describe().items()}

    def notes(self) -> list[str]:
        """Every provider's notes."""
        return [note for provider in self._providers.values() for note in provider.notes()]

    def compare(
        self, saved: Settings, present: Settings, checkpoint: Bundle | None, run_settings: RunSettings
    ) -> dict[str, str]:
        """On rank 0, refuse a resume that is not the same run.

        Args:
            saved: The settings that the run was saved with.
            present: This start's.
            checkpoint: What the run will go on from, if anything.
            run_settings: Knows which changes are free, and which are intended.

        Returns:
            A description of each intended change, by key.
        """
        saved = dict(saved)
        present = dict(present)
        further: dict[str, Change] = {}
        for provider in self._providers.values():
            further |= provider.compare(saved, present, checkpoint)
        changes = run_settings.changes(saved, present)
        unexplained = {key: change.text for key, change in further.items() if change.follows_from.isdisjoint(changes)}
        run_settings.permission.require(changes | unexplained)
        return changes | {key: change.text for key, change in further.items()}

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> Progress:
        """Put every provider back as in `checkpoint`, apart from the `changed` settings. Every rank calls it."""
        for provider in self._providers.values():
            self._world.together(functools.partial(provider.restore, checkpoint, changed))
        for provider in self._providers.values():
            provider.after_restore()
        return self._world.together(lambda: saved_progress(checkpoint))

    def capture(self, progress: Progress, allows_own_copies: bool) -> dict[str, Any]:
        """Make this rank's part of a checkpoint. Every rank calls it.

        Args:
            progress: Where the run is.
            allows_own_copies: Whether state may differ between the ranks, which ties the run to their number.
        """
        for provider in self._providers.values():
            provider.before_capture()
        states = self._world.together(lambda: [provider.capture() for provider in self._providers.values()])
        merged = _merged(states)
        if "local" in merged.copies:  # A digest sees the order of the keys, and this one has always come last.
            merged.copies["local"] = merged.copies.pop("local")
        part = merged.entries | self._place_copies(merged.copies)
        if "ranks" in part and not allows_own_copies:
            key = next(iter(part["ranks"][str(self._world.rank)]))
            message = f"The elastic engine needs the same {key} on every rank. Make it the same, or use another engine."
            raise agreed(ResumableError(message, kind="depends_on_ranks"))
        if self._world.rank == 0:
            part["run"] = _counters(progress, merged)
        return part

    def compare_ranks(self) -> None:
        """Let the providers learn what the ranks hold alike, as they do before a save. Every rank calls it."""
        for provider in self._providers.values():
            provider.compare_ranks()

    # The rest needs no other rank.

    def mark(self) -> None:
        """Between two steps, let every provider note what `rewind` will need."""
        for provider in self._providers.values():
            provider.mark()

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Take every provider back to the mark, until `undo` is closed. Raises StateGone if one cannot go back."""
        for provider in self._providers.values():
            provider.rewind(undo)

    def has_own_changes(self) -> bool:
        """Whether what `pack_own` gives may have changed since the mark."""
        return any(provider.has_own_changes() for provider in self._providers.values())

    def pack_own(self, largest: float = math.inf) -> bytes:
        """The state that may differ between the ranks. Raises StateGone if it has more than the `largest` bytes."""
        return own_state.pack(_merged([provider.capture_own() for provider in self._providers.values()]), largest)

    def capture_shards(self) -> dict[str, Any]:
        """This rank's ranges of a sharded model and of its optimizers' state."""
        return _merged([provider.capture_alone() for provider in self._providers.values()]).entries

    def capture_alone(self, progress: Progress, own_parts: Sequence[bytes]) -> dict[str, Any]:
        """Make all of a checkpoint but other ranks' shards.

        Args:
            progress: Where the run is.
            own_parts: What `pack_own` has given on each rank. Empty if all hold what this one does.
        """
        with self._world.standing_in_for_first():
            whole = _merged([provider.capture_alone() for provider in self._providers.values()])
        everyones = [own_state.unpack(part, self._world.device) for part in own_parts]
        return whole.entries | own_state.join(whole, everyones) | {"run": _counters(progress, whole)}

    def _place_copies(self, copies: Mapping[str, RankCopy]) -> dict[str, Any]:
        """What all ranks agree on is written once, and the rest by each rank under its own number."""
        world = self._world
        undecided = [key for key, copy in copies.items() if copy.per_rank is None and world.size > 1]
        hashes = world.together(lambda: {key: digest({key: copies[key].value}) for key in undecided})
        everyones = world.gather(hashes)
        shared = {}
        own = {}
        for key, copy in copies.items():
            if copy.per_rank or any(theirs.get(key) != hashes.get(key) for theirs in everyones):
                own[key] = copy.value
            elif world.rank == 0:
                shared[key] = copy.value
        return {**shared, "ranks": {str(world.rank): own}} if own else shared


def _merged(states: Iterable[State]) -> State:
    merged = State()
    for state in states:
        merged.add(state)
    return merged


def _counters(progress: Progress, state: State) -> dict[str, Any]:
    # The time is in the manifest, as it differs between runs that have the same bits.
    counted = {name: value for name, value in vars(progress).items() if name != "seconds"}
    return {"progress": counted, **state.counters}


def saved_progress(checkpoint: Bundle) -> Progress:
    """Read how far the run had come in `checkpoint`."""
    return Progress(**checkpoint.load("run", "progress"), seconds=checkpoint.manifest.info["seconds"])


def require_same_on_all_ranks(settings: Settings, world: World) -> None:
    """Refuse `settings` that differ between the ranks of the `world`, which would part ways later or go wrong unseen.

    A config may differ, as it often holds the rank.
    """
    own = {key: value for key, value in settings.items() if not key.startswith("config.") and INSIDE not in key}
    first = world.on_first(lambda: own)
    differences = [(key, own.get(key)) for key in first | own if first.get(key) != own.get(key)]
    for rank, theirs in enumerate(world.gather(differences)):
        if theirs:
            key, value = theirs[0]
            raise agreed(
                ResumableError(
                    f"{key} is {first.get(key)!r} on rank 0 and {value!r} on rank {rank}. Give every rank the same "
                    "seed, settings and whole data set: the run shares out the work and the randomness.",
                    kind="ranks_differ",
                )
            )

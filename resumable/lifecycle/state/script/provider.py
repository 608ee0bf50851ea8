"""All of a script's state, as one part of its checkpoints."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from resumable.distributed.process_group import World
from resumable.errors import StateGone
from resumable.lifecycle.run_settings import RunSettings
from resumable.lifecycle.state.found.part import summary
from resumable.lifecycle.state.script.group import Group, Roots, Surroundings
from resumable.lifecycle.state.script.mark import ScriptMark
from resumable.objects.changes import ChangeApplier, ChangePacker, Findings
from resumable.objects.known_code import KnownCode
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, RankCopy, State, StateProvider, find_copy

_KEY = "found.script"
_SETTINGS = "found.settings"


class Client(Protocol):
    """Whatever runs the loops. It has state of its own, such as their position and their variables."""

    def capture(self, packer: ChangePacker) -> dict[str, Any]:
        """That state, as plain data. A `packer` makes such data of any value."""

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        """Put back what was `stored`. An `applier` makes the values that the packer has packed."""

    def mark(self) -> Mapping[str, Any]:
        """Between two steps, note that state. Returns, by name, any objects in it that a step may write to."""

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the `mark` for a `capture`, until `undo` is closed. Raises StateGone if that cannot be done."""


class ScriptState(StateProvider):
    """The groups of objects that are in use, outermost first, and the client's own state.

    Args:
        world: The ranks.
        run_settings: Knows which changes are intended.
        patterns: The paths that the user has left out.
        client: Runs the loops.

    Attributes:
        groups: One for each loop that the script has come to, and that a resume would come to again.
        code: The script's.
        changes: By key, a description of each intended change that has been found so far.
        description: What the client wants in each manifest.
        findings: What the last `capture` has met.
    """

    def __init__(self, world: World, run_settings: RunSettings, patterns: Sequence[str], client: Client) -> None:
        self.groups: list[Group] = []
        self.code = KnownCode(may_pack_tools=True)
        self.changes: dict[str, str] = {}
        self.description: dict[str, Any] = {}
        self.findings = Findings()
        self._world = world
        self._run_settings = run_settings
        self._patterns = patterns
        self._client = client
        self._ended: list[Group] = []
        self._loaders_used: set[str] = set()
        self._first_settings: Settings | None = None
        self._notes: list[str] = []
        self._mark: ScriptMark | None = None

    def add_group(self, roots: Roots, older: Set[int] = frozenset()) -> Group:
        """Take in the `roots` that the script has built since the last group, apart from objects with `older` ids."""
        group = Group(roots, Surroundings(self._world, self._patterns, self.code, list(self.groups), older))
        self.groups.append(group)
        if self._first_settings is None:
            self._first_settings = group.settings
        return group

    def end_groups(self, kept: int) -> None:
        """Drop all but so many `kept` groups. Until `release`, a checkpoint still has their weights for readers."""
        if ended := self.groups[kept:]:
            self._ended = ended if any(group.models.states for group in ended) else self._ended
            del self.groups[kept:]

    def release(self) -> None:
        """Let go of the groups that have ended."""
        self._ended = []

    def drop_mark(self) -> None:
        """Let go of the objects that the last `mark` has noted."""
        self._mark = None

    def watching_optimizers(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which an optimizer's step is noticed, as no `rewind` can take that back."""

        def before_step(*call: Any) -> Any:
            return self._mark.before_optimizer_step(*call) if self._mark else None

        return register_optimizer_step_pre_hook(before_step)

    @property
    def loaders(self) -> list[Any]:
        """The script's `DataLoader`s."""
        return [loader for group in self.groups for loader in group.found.loaders.values()]

    def note_use(self, iterable: Any) -> None:
        """Note that the script trains on an `iterable`. If it is a loader, a resume compares its settings."""
        for group in self.groups:
            self._loaders_used |= {path for path, loader in group.found.loaders.items() if loader is iterable}

    def compare_group(self, checkpoint: Bundle) -> None:
        """Refuse the newest group unless it is built as it was for a `checkpoint`. Every rank calls it."""

        def compare() -> dict[str, str]:
            group = self.groups[-1]
            all_saved = checkpoint.load(_SETTINGS)
            saved = all_saved[len(self.groups) - 1] if len(self.groups) <= len(all_saved) else {}
            present = group.settings | self._loader_settings(group, lambda path: True)
            for key in saved.keys() ^ present.keys():
                if key.startswith("data."):  # A loader that no loop had used yet, or that has another name.
                    saved.pop(key, None)
                    present.pop(key, None)
            for provider in group.providers:
                provider.compare(saved, present, None if group.is_beside_training else checkpoint)
            changes = self._run_settings.changes(saved, present)
            self._run_settings.permission.require(changes)
            return changes

        def restructure() -> None:
            stored = checkpoint.load(*self._place_in(checkpoint), accelerator=self._world.device)["groups"]
            if len(self.groups) <= len(stored):
                self.groups[-1].restructure(checkpoint, stored[len(self.groups) - 1])

        self._world.together(restructure)  # Only then do the models have the tensors that were saved.
        self.changes |= self._world.on_first(compare)

    def restore_groups(self, checkpoint: Bundle, first: int = 0) -> list[str]:
        """Restore the groups from number `first` on, and the client. Returns warnings. Every rank calls it."""
        return self._world.together(functools.partial(self._restore, checkpoint, first))

    def stored_by_client(self, checkpoint: Bundle, key: str) -> Any:
        """What the client has stored in a `checkpoint` under a `key`."""
        return checkpoint.load(*self._place_in(checkpoint), "client", key, accelerator=self._world.device)

    # As a provider.

    def settings(self) -> Settings:
        """Those of the first group, and the number of ranks, as the script shares out the data itself."""
        return {**(self._first_settings or {}), "ranks": self._world.size}

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Leave the groups out of `saved` and `present`. Each has been compared with the `checkpoint` already."""
        if checkpoint:
            for key in {*(self._first_settings or ()), *checkpoint.manifest.info["protected"]["group_settings"]}:
                saved.pop(key, None)
                present.pop(key, None)
        return {key: Change(text) for key, text in self.changes.items()}

    def describe(self) -> dict[str, Any]:
        """The models, and what the client adds."""
        groups = [*self.groups, *self._ended]
        groups.sort(key=lambda group: not any(state.is_trained for state in group.models.states.values()))
        models = {name: counts for group in groups for name, counts in group.models.describe()["models"].items()}
        protected = {**self.description.get("protected", {}), "group_settings": list(self._first_settings or ())}
        return {"layout": {}, "models": models, **self.description, "protected": protected}

    def before_capture(self) -> None:
        """Let the ranks agree on which writes what."""
        for group in *self._ended, *self.groups:
            group.models.before_capture()

    def capture(self) -> State:
        """This rank's part of all the groups, and the client's state."""
        return self._capture(lambda provider: provider.capture())

    def compare_ranks(self) -> None:
        """Find the optimizers that share out their work."""
        for group in self.groups:
            group.models.compare_ranks()

    def mark(self) -> None:
        """Note how the groups and the client are."""
        if any(group.models.is_sharded for group in self.groups):
            self._mark = None
            return
        if self._mark is None or self._mark.groups != self.groups:
            self._mark = ScriptMark(self.groups, self.code)
        self._mark.take(self._client.mark())

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the mark, until `undo` is closed."""
        if self._mark is None:
            raise StateGone("the script shards its model or its optimizer")
        undo.callback(self.groups.__setitem__, slice(None), list(self.groups))
        self.groups[:] = self._mark.groups
        self._mark.rewind(undo)
        self._client.rewind(undo)

    def has_own_changes(self) -> bool:
        """Always, as each rank has its own variables."""
        return True

    def capture_own(self) -> State:
        """This rank's variables, found state and buffers."""
        if self._mark is None:
            raise StateGone("the script shards its model or its optimizer")
        return self._capture(lambda provider: provider.capture_own())

    def capture_alone(self) -> State:
        """All the groups, and the client's state, as this rank has them."""
        return self._capture(lambda provider: provider.capture_alone())

    def _capture(self, capture: Callable[[StateProvider], State]) -> State:
        state = State()
        for group in *self._ended, *self.groups:
            for provider in group.providers:
                _merge(state, capture(provider))
        with torch.no_grad():
            packers = [group.packer(self._others(group)) for group in self.groups]
            client = self._client.capture(packers[0])
            pairs = zip(self.groups, packers, strict=True)
            groups = [group.capture_found(packer, self._others(group)) for group, packer in pairs]
        self.findings = Findings()
        for packer in packers:
            self.findings.saved += packer.findings.saved
            self.findings.unstorable |= packer.findings.unstorable
        own = {"groups": groups, "client": client, "loaders_used": sorted(self._loaders_used)}
        state.copies[_KEY] = RankCopy(own | {"not_stored": list(self.findings.unstorable)})
        if self._world.rank == 0:
            is_used = self._loaders_used.__contains__
            state.entries[_SETTINGS] = [group.settings | self._loader_settings(group, is_used) for group in self.groups]
        return state

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Make all as it is in `checkpoint`. The settings that have `changed` are known already."""
        self._notes = self._restore(checkpoint, first=0)

    def notes(self) -> list[str]:
        """What could not be restored as it was."""
        return self._notes

    def _restore(self, checkpoint: Bundle, first: int) -> list[str]:
        stored = checkpoint.load(*self._place_in(checkpoint), accelerator=self._world.device)
        self._loaders_used = set(stored["loaders_used"])
        warnings = []
        if lacking := stored["not_stored"]:
            warnings.append(f"NOT EXACT: the checkpoint lacks {summary(lacking)}, which could not be stored.")
        for number, (group, own) in enumerate(zip(self.groups, stored["groups"], strict=False)):
            if number < first:
                continue
            applier, its_warnings = group.restore(checkpoint, own, self._others(group), set(self.changes))
            if number == 0:
                self._client.restore(stored["client"], applier)
            warnings += its_warnings
        return warnings

    def _place_in(self, checkpoint: Bundle) -> tuple[str, ...]:
        return find_copy(checkpoint, _KEY, self._world.rank) or ("ranks", "0", _KEY)

    def _others(self, group: Group) -> dict[str, Any]:
        others: Iterable[tuple[int, Group]] = enumerate(self.groups)
        return {
            f"{n} {name}": each for n, other in others if other is not group for name, each in other.known().items()
        }

    def _loader_settings(self, group: Group, is_wanted: Callable[[str], bool]) -> Settings:
        return {
            key: value for path, own in group.loader_settings.items() if is_wanted(path) for key, value in own.items()
        }


def _merge(state: State, more: State) -> None:
    """Each group has keys of its own, but for a few dicts with an entry for each model or optimizer."""
    for key, value in more.entries.items():
        is_by_name = key in ("modes", "average") or key.startswith("found.")
        state.entries[key] = state.entries.get(key, {}) | value if is_by_name else value
    for key, copy in more.copies.items():
        earlier = state.copies[key].value if key in state.copies else {}
        state.copies[key] = RankCopy(earlier | copy.value, copy.per_rank)
    for key, value in more.counters.items():
        state.counters[key] = state.counters.get(key, {}) | value
    state.checks |= more.checks

"""Going back to an earlier checkpoint in the same process, when the spike guard finds that training has diverged."""

from collections.abc import Sequence
from typing import Any

from resumable.data.source import BatchSource
from resumable.distributed.process_group import agreed
from resumable.errors import Diverged, ResumableError
from resumable.lifecycle.state.buffers import BufferCopy
from resumable.lifecycle.state.found.inventory import without
from resumable.lifecycle.state.optimizer_state import parameters_of
from resumable.objects.rewind_point import data_scope
from resumable.objects.snapshot import Snapshot
from resumable.objects.walk import Scope
from resumable.storage.bundle.reader import Bundle
from resumable.training.spike_guard import SpikeHistory
from resumable.training.training_setup import TrainingSetup


class _WholeSnapshot(Snapshot):
    skips_outputs = False


class Rollback:
    """A checkpoint says only how the script's objects differ from new ones. So this keeps them as they were built.

    Make it before anything is restored.

    Args:
        setup: The models, their optimizers and the life cycle.
        spikes: Decides when to go back, and how far.
        source: The training data.
        data: The user's own sampler or stream in that, if there is one.

    Raises:
        ResumableError: That cannot go back.
    """

    def __init__(self, setup: TrainingSetup, spikes: SpikeHistory, source: BatchSource, data: Sequence[Any]) -> None:
        described = source.describe()
        if described.get("has_hidden_state") or described["layout"].get("has_hidden_state"):
            raise ResumableError(
                "The data remembers its earlier epochs in a way that the run cannot read, so it cannot go back after a "
                "divergence. Derive each epoch from set_epoch, or pass SpikeGuard(max_rollbacks=0).",
                kind="cannot_go_back",
            )
        self._setup = setup
        self._spikes = spikes
        inventory = setup.found.inventory
        tracked = [(each.name, each.value) for each in setup.tracked]
        elsewhere = without(inventory.all_but_modules(), [*inventory.tracked.values(), *data])
        scope = inventory.scope(elsewhere, prepared=set(map(id, inventory.modules().values())))
        self._snapshots = [
            _snapshot([*setup.found.forward.roots, *tracked], scope),
            _snapshot([("data", each) for each in data], data_scope(scope)),
        ]
        for schedule in setup.schedules:
            parameters = set(map(id, [*parameters_of(schedule.optimizer), *inventory.modules().values()]))
            roots = [("optimizer", schedule.optimizer), ("scheduler", schedule.scheduler)]
            self._snapshots.append(_snapshot(roots, Scope(elsewhere=parameters, longest=None, follows_code=False)))
        self._buffers = BufferCopy(setup.engine.models.modules)
        self._buffers.take()

    @property
    def is_due(self) -> bool:
        """Whether training has diverged."""
        return self._spikes.has_diverged

    def go_back(self) -> None:
        """Restore a checkpoint from before the divergence, and pass over the data since. Every rank calls it.

        Raises:
            Diverged: The run has gone back too often, or cannot.
        """
        lifecycle = self._setup.lifecycle
        spikes = self._spikes
        step = lifecycle.progress.step
        last_sound = spikes.earliest_way_back(step)
        if last_sound is None:
            raise _diverged(step, f"it has used up max_rollbacks={spikes.guard.max_rollbacks}. Raise that, or")
        checkpoint = lifecycle.newest_checkpoint(up_to=last_sound)
        if checkpoint is None or self._has_other_structure(checkpoint):
            raise _diverged(step, f"this process cannot go back to step {last_sound:,}. Start it again, and")

        spikes.passed_over.append([last_sound + 1, step])
        cause = f"training diverged, so the run passes over the data of steps {last_sound + 1:,} to {step:,}"
        lifecycle.go_back(checkpoint, cause, before_restore=self._put_back_as_built)

    def _has_other_structure(self, checkpoint: Bundle) -> bool:
        """Pruning, for one, cannot be undone."""
        states = self._setup.engine.models.states.items()
        return any(state.unmatched(checkpoint, name)[1].keys() - state.late_buffer_names() for name, state in states)

    def _put_back_as_built(self) -> None:
        for snapshot in self._snapshots:
            snapshot.put_back()
        self._buffers.put_back()


def _snapshot(roots: list[tuple[str, Any]], scope: Scope) -> Snapshot:
    snapshot = _WholeSnapshot(lambda: (roots, scope), is_thorough=True)
    snapshot.take()
    return snapshot


def _diverged(step: int, why: str) -> BaseException:
    advice = 'retry from an earlier checkpoint with a lower learning rate: Run(..., resume=STEP, may_change=["lr"]).'
    return agreed(Diverged(f"Training diverged before step {step:,}, and {why} {advice}"))

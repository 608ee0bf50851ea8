"""What a checkpoint's manifest says of the run, beside the state in its files."""

from typing import Any, NotRequired, TypedDict

from resumable.data.fingerprint import Fingerprint
from resumable.storage.plain_values import Settings


class RunDescription(TypedDict):
    """What stays the same throughout a start. It is also in the start's record in the ledger, and in run.json.

    Each provider adds what its `describe` gives, such as "models" and "layout".
    """

    settings: Settings
    environment: dict[str, Any]  # Versions, hardware, ranks and engine.
    incidental: list[str]  # The keys of settings that do not set two runs apart.
    retention: dict[str, int]  # How many of the "last" and of the "best" checkpoints are kept.
    request: str | None  # The checkpoint that `resume=` names.
    folder: str  # As the script has spelled it.
    identity: str  # The same at every resume, and new after going back.


class CheckpointInfo(TypedDict):
    """What differs between the checkpoints of a start. One that holds only weights has just the first three.

    The checkpointer adds "kept" and "pruned".
    """

    start: int
    step: int
    seconds: float  # Of training so far.
    next_batch: NotRequired[Fingerprint | None]
    scores: NotRequired[dict[str, float | None]]  # Of these weights.
    stopped_within: NotRequired[list[int | None] | None]  # After run.stop(): the limits, which a later start may raise.
    owes_validation: NotRequired[bool]  # A preemption has left this step's validation to the next start.

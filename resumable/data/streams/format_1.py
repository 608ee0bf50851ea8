"""The place in a stream as the first release has stored it, which was the state of torchdata's loader."""

from collections.abc import Mapping
from typing import Any

from resumable.data.streams.records import OwnState, Place, StreamLayout


def layout_in(settings: Mapping[str, Any]) -> StreamLayout:
    """How the run with these `settings` has read its stream."""
    return StreamLayout(settings["train.workers"], "stream", common_reads=0)


def places_in(state: Mapping[str, Any], batch_size: int) -> tuple[list[Place], int]:
    """Return each lane's place, and whose turn it is, from the loader's `state` and its `batch_size`."""
    next_lane = 0
    lanes = [state]
    if snapshot := state.get("_snapshot"):
        by_worker = snapshot["_worker_snapshots"]
        lanes = [by_worker[f"worker_{number}"] for number in range(len(by_worker))]
        next_lane = (snapshot["_last_yielded_worker_id"] + 1) % len(lanes)
    places = []
    for lane in lanes:
        own = lane["dataset_state"]
        has_ended = own["has_ended"] or state["_iterator_finished"]
        places.append(Place(((batch_size, own["count"]),), has_ended, OwnState(own["dataset"])))
    return places, next_lane

"""Collecting a validation's predictions on the host, without waiting for each batch."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from resumable.data.workers import BatchRequest, Keying
from resumable.devices.readout import Reading, Readout
from resumable.errors import ResumableError


class Predictions:
    """This rank's predictions for one validation set.

    Args:
        readout: Brings them to the host.

    Attributes:
        by_sample: Those that `read` has waited for, by keys that sort in the data set's order.
    """

    def __init__(self, readout: Readout) -> None:
        self.by_sample: dict[tuple[int, ...], Any] = {}
        self._readout = readout
        self._under_way: list[tuple[list[tuple[int, ...]], Any]] = []

    def add(self, request: BatchRequest, predictions: Any, may_be_regrouped: bool) -> None:
        """Keep a copy of a batch's predictions, which may then be written to again.

        Args:
            request: The batch's.
            predictions: One for each of its samples.
            may_be_regrouped: Whether a collate function of the user's may have dropped or added samples.
        """
        count = len(request.samples)
        if predictions is None or (len(predictions) != count and not may_be_regrouped):
            found = "none" if predictions is None else len(predictions)
            raise ResumableError(
                f"A batch of {count} samples gave {found} predictions. With `evaluate`, the loss function must "
                "return rs.Output(..., predictions=...) with one entry for each sample.",
                kind="bad_predictions",
            )
        samples = _places(request, len(predictions))
        if isinstance(predictions, torch.Tensor):
            self._under_way.append((samples, self._readout.start(predictions)))
        else:
            rows = [tree_map_only((torch.Tensor, np.ndarray), self._start_copy, row) for row in predictions]
            self._under_way.append((samples, rows))

    def read(self) -> None:
        """Wait for those that have been added."""
        # Each row gets ordinary memory of its own. A view would take its whole batch along when it is sent.
        for samples, batch in self._under_way:
            if isinstance(batch, Reading):
                rows = [row.clone() for row in batch.tensor()]
            else:
                rows = tree_map_only(Reading, lambda reading: reading.tensor().clone(), batch)
            self.by_sample.update(zip(samples, rows, strict=True))
        self._under_way = []

    def _start_copy(self, values: Any) -> Any:
        return self._readout.start(values) if isinstance(values, torch.Tensor) else values.copy()


def _places(request: BatchRequest, count: int) -> list[tuple[int, ...]]:
    """Where each of a batch's predictions belongs among all."""
    has_indices = request.keying is not Keying.PLACE and type(request.samples[0]) is int
    if not has_indices:
        return [(request.step, request.slot, place) for place in range(count)]
    if count == len(request.samples):
        return [(index,) for index in request.samples]
    return [(request.samples[0], place) for place in range(count)]

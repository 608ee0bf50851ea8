"""Collecting a validation's predictions on the host, without waiting for each batch."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from resumable.devices.readout import Reading, Readout
from resumable.errors import ResumableError


class Predictions:
    """This rank's predictions for one validation set.

    Args:
        readout: Brings them to the host.

    Attributes:
        by_sample: Those that `read` has waited for, by the sample's index.
    """

    def __init__(self, readout: Readout) -> None:
        self.by_sample: dict[int, Any] = {}
        self._readout = readout
        self._under_way: list[tuple[list[int], Any]] = []

    def add(self, samples: list[int], predictions: Any) -> None:
        """Keep a copy of a batch's `predictions`, one for each of its `samples`. They may then be written to again."""
        if predictions is None or len(predictions) != len(samples):
            found = "none" if predictions is None else len(predictions)
            raise ResumableError(
                f"A batch of {len(samples)} samples gave {found} predictions. With `evaluate`, the loss function must "
                "return rs.Output(..., predictions=...) with one entry for each sample.",
                kind="bad_predictions",
            )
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

"""How many batches a DataLoader has really delivered.

With workers, a DataLoader takes batches from its sampler well before the training loop sees them, and torch has
no public way for a sampler to learn how far behind the loop is. This is the one place that looks inside.
"""

import inspect
import sys
from collections.abc import Callable


def delivered_counter() -> Callable[[], int] | None:
    """Find the `DataLoader` that is asking a sampler for batches. Call it from inside the sampler's iterator.

    Returns:
        A function that tells how many batches that loader has delivered. None if the caller does not read ahead.
    """
    module = sys.modules.get("torch.utils.data.dataloader")
    frame = inspect.currentframe()
    while module and frame:
        if frame.f_code.co_name == "_next_index":
            caller = frame.f_locals.get("self")
            # The exact type: torchdata's loader asks for the state as it reads ahead, and wants that position.
            if type(caller) is module._MultiProcessingDataLoaderIter:
                return _counter(vars(caller))
        frame = frame.f_back
    return None


def _counter(attributes: dict[str, int]) -> Callable[[], int]:
    # Holding the attributes, not the iterator, lets its workers end after a `break` while the count stays readable.
    def delivered() -> int:
        """Return how many batches the training loop has received."""
        if not attributes["_in_order"]:
            raise ValueError("A DataLoader with in_order=False has no position to save. Remove that option.")
        return attributes["_num_yielded"]

    return delivered

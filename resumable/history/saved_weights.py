"""Reads one model's weights out of a checkpoint, with its moving average in their place if it has one."""

import functools
from typing import TYPE_CHECKING, Any, cast

from resumable.errors import ResumableError
from resumable.storage.bundle.encoded_tree import children, is_tensor_node, source_of
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.bundle.raw_reader import RawBundle
from resumable.storage.bundle.raw_tensor import STORED_TYPES, RawTensor

if TYPE_CHECKING:
    from resumable.storage.bundle.reader import Bundle

# A weight's shape, its dtype, and the dtype of what is read for it, which may be its moving average.
Form = tuple[list[int], str, str]


class SavedWeights:
    """A model's state dict in a checkpoint. Making this reads no tensor.

    Args:
        bundle: The open checkpoint. The methods that give torch's tensors need a `Bundle`.
        model: The model's name, or None for the first.
        raw: Whether to ignore the moving average.

    Attributes:
        folder: The checkpoint's folder.
        nodes: The entries of the state dict, still encoded.
        sources: The same, with the moving average in the place of each weight that has one.
    """

    def __init__(self, bundle: RawBundle, model: str | None, raw: bool) -> None:
        self._bundle = cast("Bundle", bundle)
        self.folder = bundle.manifest.folder
        self._name = _model_name(bundle, model)
        self.nodes = children(bundle.node([self._name]))
        has_average = not raw and bundle.keys("average", self._name)
        self._averages = children(bundle.node(["average", self._name])) if has_average else {}
        self.sources = self.nodes | self._averages

    def shape(self, key: str) -> tuple[int, ...] | None:
        """Return a dense tensor's shape, or None for anything else, such as a module's extra state.

        Args:
            key: A key of the state dict.
        """
        node = self.nodes[key]
        return tuple(node["shape"]) if is_tensor_node(node) else None

    def forms(self) -> dict[str, Form]:
        """Return the form of each entry that is a dense tensor, unless its moving average has another shape."""
        forms = {}
        with well_formed(self.folder):
            for key, node in self.nodes.items():
                source = self.sources[key]
                is_dense = is_tensor_node(node) and is_tensor_node(source) and node["dtype"] in STORED_TYPES
                if is_dense and source["shape"] == node["shape"]:
                    forms[key] = (node["shape"], node["dtype"], source["dtype"])
        return forms

    def load_all(self) -> dict[str, Any]:
        """Return the state dict."""
        weights = self._bundle.load(self._name)
        if self._averages:
            for key, average in self._bundle.load("average", self._name).items():
                # In place, which keeps the weight's dtype and any tie to another weight.
                weights[key].copy_(average)
        return weights

    def load(self, key: str) -> Any:
        """Return one entry of the state dict.

        Args:
            key: Its key.
        """
        if key not in self._averages:
            return self._bundle.load(self._name, key)
        from resumable.storage.bundle.state_tree import DTYPES  # It imports torch.

        return self._bundle.load("average", self._name, key).to(DTYPES[self.nodes[key]["dtype"]])

    def outline(self) -> dict[str, Any]:
        """Return, for each key of the state dict, its shape and a function that reads it."""
        return {key: (self.shape(key), functools.partial(self.load, key)) for key in self.nodes}

    def read_all(self) -> dict[str, RawTensor] | None:
        """Return the bytes of what `load_all` gives, without torch.

        Returns:
            None if that takes torch: an entry is no dense tensor, or a moving average must be rounded to another dtype.
        """
        forms = self.forms()
        if len(forms) < len(self.sources) or any(dtype != stored for _, dtype, stored in forms.values()):
            return None
        # Tied weights are read once, and all get the moving average that any of them has.
        ties = {key: source_of(node) for key, node in self.nodes.items()}
        key_to_read = {ties[key]: key for key in [*self.nodes, *self._averages]}
        tensors = self._bundle.read_raw({(key,): self.sources[key] for key in key_to_read.values()})
        return {key: tensors[(key_to_read[tie],)] for key, tie in ties.items()}

    def read_joined(self, keys: list[str]) -> RawTensor:
        """Return the elements of several `sources` in one flat tensor.

        Args:
            keys: Those of dense tensors that are stored with one dtype.
        """
        data = self._bundle.read_joined({(key,): self.sources[key] for key in keys})
        dtype = self.sources[keys[0]]["dtype"]
        return RawTensor(dtype, (len(data) // STORED_TYPES[dtype].size,), data)


def _model_name(bundle: RawBundle, model: str | None) -> str:
    names = list(bundle.manifest.info["models"])
    if not model and names:
        return names[0]
    if model not in names:
        raise ResumableError(
            f"The run has no model {model!r}. Name one of its models: {', '.join(names)}.", kind="no_such_model"
        )
    return str(model)

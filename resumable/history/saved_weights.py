"""Reads one model's weights out of a checkpoint, with its moving average in their place if it has one."""

import functools
from typing import TYPE_CHECKING, Any

from resumable.errors import ResumableError

if TYPE_CHECKING:
    from resumable.storage.bundle.reader import Bundle


def load_weights(bundle: "Bundle", model: str | None, raw: bool) -> dict[str, Any]:
    """Return a model's state dict.

    Args:
        bundle: The open checkpoint.
        model: The model's name, or None for the first.
        raw: Whether to ignore the moving average.
    """
    name = _model_name(bundle, model)
    weights = bundle.load(name)
    if bundle.keys("average", name) and not raw:
        for key, average in bundle.load("average", name).items():
            # In place, which keeps the weight's dtype and any tie to another weight.
            weights[key].copy_(average)
    return weights


def outline_weights(bundle: "Bundle", model: str | None, raw: bool) -> dict[str, Any]:
    """Return, for each key of a model's state dict, its shape and a function that reads it.

    Args:
        bundle: The open checkpoint.
        model: The model's name, or None for the first.
        raw: Whether to ignore the moving average.
    """
    name = _model_name(bundle, model)
    forms = bundle.forms(name)
    averaged = set() if raw else set(bundle.keys("average", name))

    def load(key: str) -> Any:
        if key not in averaged:
            return bundle.load(name, key)
        _, dtype = forms[key]
        return bundle.load("average", name, key).to(dtype)

    outline = {}
    for key in bundle.keys(name):
        shape, _ = forms.get(key, (None, None))  # A module's extra state need not be a tensor.
        outline[key] = (shape, functools.partial(load, key))
    return outline


def _model_name(bundle: "Bundle", model: str | None) -> str:
    names = list(bundle.manifest.info["models"])
    if not model and names:
        return names[0]
    if model not in names:
        raise ResumableError(
            f"The run has no model {model!r}. Name one of its models: {', '.join(names)}.", kind="no_such_model"
        )
    return str(model)

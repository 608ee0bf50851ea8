"""Parameter groups by name."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from resumable.lifecycle.state.model_state import plain_name
from resumable.training.patterns import Patterns, matching


def groups(
    model: nn.Module, weight_decay: float, *, lr: Mapping[str, float] | None = None, no_decay: Patterns = ()
) -> list[dict[str, Any]]:
    """For an optimizer. Biases, norms and embeddings get no decay. Of the patterns in `lr`, the first match counts."""
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    spared = {parameters[name] for name in matching(parameters, no_decay, "The no_decay")}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or type(module).__name__.endswith("Norm"):
            spared.update(module.parameters(recurse=False))
    rated = [(matching(parameters, pattern, "The lr"), {"lr": rate}) for pattern, rate in (lr or {}).items()]
    members: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            choice = next((number for number, (names, _) in enumerate(rated) if name in names), -1)
            members.setdefault((choice, parameter.ndim < 2 or parameter in spared), []).append(parameter)
    return [
        {"params": members[choice, is_spared], "weight_decay": 0.0 if is_spared else weight_decay}
        | (rated[choice][1] if choice >= 0 else {})
        for choice, is_spared in sorted(members)
    ]

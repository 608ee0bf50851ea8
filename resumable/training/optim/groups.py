"""An optimizer's parameter groups, chosen by the parameters' names."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from resumable.lifecycle.state.model_state import plain_name
from resumable.training.patterns import Patterns, matching

# In place of a pattern's number: the optimizer's own learning rate. Its groups are sorted first.
_NO_PATTERN = -1


def groups(
    model: nn.Module, weight_decay: float, *, lr: Mapping[str, float] | None = None, no_decay: Patterns = ()
) -> list[dict[str, Any]]:
    """Make an optimizer's parameter groups, with no weight decay on biases, norms and embeddings.

    Pass the result in place of `model.parameters()`. Frozen parameters are left out. A pattern is the name of a
    parameter or of a module, in which `*` stands for anything.

    Args:
        model: The model whose parameters are to be trained.
        weight_decay: The weight decay of all parameters that are not exempt.
        lr: Learning rates by pattern. The first pattern that matches a parameter counts. A parameter that matches
            none has the optimizer's learning rate.
        no_decay: Patterns of further parameters that get no weight decay.

    Returns:
        The groups that are not empty. Those with the optimizer's learning rate come first, and then those of each
        pattern. For each learning rate, the group with weight decay comes before the one without.

    Raises:
        ResumableError: A pattern matches no parameter.

    Example:
        >>> model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
        >>> optimizer = torch.optim.AdamW(rs.optim.groups(model, 0.1, lr={"head": 0.01}), lr=0.001)
        >>> [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
        [(0.001, 0.1), (0.001, 0.0), (0.01, 0.1), (0.01, 0.0)]
    """
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    exempt = {parameters[name] for name in matching(parameters, no_decay, "no_decay")}
    exempt |= _norm_and_embedding_parameters(model)

    learning_rates = []
    pattern_numbers: dict[str, int] = {}
    for number, (pattern, learning_rate) in enumerate((lr or {}).items()):
        learning_rates.append(learning_rate)
        for name in matching(parameters, pattern, "lr"):
            pattern_numbers.setdefault(name, number)

    members: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            number = pattern_numbers.get(name, _NO_PATTERN)
            is_exempt = parameter.ndim < 2 or parameter in exempt
            members.setdefault((number, is_exempt), []).append(parameter)

    parameter_groups = []
    for number, is_exempt in sorted(members):
        group = {"params": members[number, is_exempt], "weight_decay": 0.0 if is_exempt else weight_decay}
        if number != _NO_PATTERN:
            group["lr"] = learning_rates[number]
        parameter_groups.append(group)
    return parameter_groups


def _norm_and_embedding_parameters(model: nn.Module) -> set[nn.Parameter]:
    found: set[nn.Parameter] = set()
    for module in model.modules():
        # Libraries have norms of their own, such as LlamaRMSNorm, which share no base class.
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or type(module).__name__.endswith("Norm"):
            found.update(module.parameters(recurse=False))
    return found

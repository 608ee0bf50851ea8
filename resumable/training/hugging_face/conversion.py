"""Between a transformers model's tensors and its checkpoint's.

Since version 5 they may differ: transformers renames, fuses and transposes tensors when it loads, and undoes that when
it saves. Its own code does the work here.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from resumable.distributed.seeding import preserved

Tensors = dict[str, torch.Tensor]


def to_checkpoint(weights: Tensors, config: Mapping[str, Any]) -> Tensors:
    """The tensors that `save_pretrained` would write.

    Args:
        weights: The model's state dict.
        config: The content of its config.json, which must name a class of transformers.
    """
    import transformers

    model_class = getattr(transformers, config["architectures"][0])
    if int(transformers.__version__.partition(".")[0]) < 5:
        return weights
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    kept = dict(weights)
    for name, source in model.all_tied_weights_keys.items():
        # Weights that the script has untied are both kept, and transformers then leaves them untied.
        if name != source and name in kept and source in kept and torch.equal(kept[name], kept[source]):
            del kept[name]
    return revert_weight_conversion(model, kept)


def from_checkpoint(tensors: Tensors, model: Any) -> tuple[Tensors, list[str]]:
    """The tensors that `from_pretrained` would make of a checkpoint's.

    Args:
        tensors: What the checkpoint holds.
        model: The transformers model that they are meant for, which is not changed.

    Returns:
        The tensors by the model's names, and the names of those that it has no place for. One whose shape does not
        fit is on the meta device, with the checkpoint's shape.
    """
    with preserved(torch.device("cpu")):  # Missing tensors are drawn at random.
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(tensors),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    state = loaded.state_dict(keep_vars=True)
    misfits = {name: shape for name, shape, _ in report["mismatched_keys"]}
    # By identity, to cover the other names of tied weights.
    drawn = {id(state[name]) for name in [*report["missing_keys"], *misfits] if name in state}
    converted = {name: tensor.detach() for name, tensor in state.items() if id(tensor) not in drawn}
    converted |= {name: torch.empty(shape, device="meta") for name, shape in misfits.items()}
    return converted, sorted(report["unexpected_keys"])

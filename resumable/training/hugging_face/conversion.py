"""Converting between a transformers model's tensors and those in the files of `save_pretrained`.

Since version 5 they may differ: transformers renames, fuses and transposes tensors when it loads, and undoes that when
it saves. Its own code does the work here.
"""

import copy
import json
import tempfile
from collections.abc import Mapping
from typing import Any

import torch

from resumable.distributed.seeding import preserved

Tensors = dict[str, torch.Tensor]


def empty_model(config: Mapping[str, Any]) -> Any:
    """The model that `from_pretrained` would build from a config, with no memory for its weights.

    Args:
        config: The content of a config.json, which must name a class of transformers.
    """
    import transformers

    model_class = getattr(transformers, config["architectures"][0])
    # Through a file, as only then does transformers decode its own spelling of values such as infinity.
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        model_config = model_class.config_class.from_json_file(file.name)
    with torch.device("meta"):
        return model_class(model_config)


def differences(weights: Tensors, model: Any) -> list[str]:
    """Each way in which a state dict does not fit a model, in words.

    Args:
        weights: The trained model's state dict.
        model: What `empty_model` returned for its config.
    """
    expected = model.state_dict()
    found = [f"{name} would be dropped" for name in weights if name not in expected]
    for name, tensor in expected.items():
        if name not in weights:
            found.append(f"{name} would be drawn at random")
        elif weights[name].shape != tensor.shape:
            found.append(f"{name} has the shape {tuple(weights[name].shape)} and not {tuple(tensor.shape)}")
    return found


def to_saved_form(weights: Tensors, model: Any) -> Tensors:
    """The tensors that `save_pretrained` would write.

    Args:
        weights: The trained model's state dict.
        model: What `empty_model` returned for its config.
    """
    import transformers

    major_version = int(transformers.__version__.partition(".")[0])
    if major_version < 5:
        return weights
    from transformers.core_model_loading import revert_weight_conversion

    kept = dict(weights)
    for name, source in model.all_tied_weights_keys.items():
        # Weights that the script has untied are both kept, and transformers then leaves them untied.
        if name != source and name in kept and source in kept and torch.equal(kept[name], kept[source]):
            del kept[name]
    return revert_weight_conversion(model, kept)


def from_saved_form(tensors: Tensors, model: Any) -> tuple[Tensors, list[str]]:
    """The tensors that `from_pretrained` would make of saved ones.

    Args:
        tensors: What the files of `save_pretrained` hold.
        model: The transformers model that they are meant for, which is not changed.

    Returns:
        The tensors by the model's names, and the names of those that it has no place for. One whose shape does not
        fit is on the meta device, with the saved shape.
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
    wrong_shapes = {name: shape for name, shape, _ in report["mismatched_keys"]}
    not_loaded = [*report["missing_keys"], *wrong_shapes]
    # By identity, to cover the other names of tied weights.
    drawn = {id(state[name]) for name in not_loaded if name in state}
    converted = {name: tensor.detach() for name, tensor in state.items() if id(tensor) not in drawn}
    converted |= {name: torch.empty(shape, device="meta") for name, shape in wrong_shapes.items()}
    return converted, sorted(report["unexpected_keys"])

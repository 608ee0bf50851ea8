"""The files of an export that `from_pretrained` reads."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from resumable.errors import ResumableError
from resumable.storage.files import list_names
from resumable.training.hugging_face import conversion, pruning
from resumable.training.hugging_face.adapter import PEFT_PREFIX
from resumable.training.hugging_face.conversion import Tensors

# Files that a loader would prefer to an export's, or would combine with them.
_RIVALS_OF_MODEL = ("adapter_config.json", "model.safetensors.index.json")
_RIVALS_OF_ADAPTER = ("config.json",)  # It makes transformers look for the base model here.
_RIVALS_OF_TOKENIZER = (
    "added_tokens.json",
    "additional_chat_templates",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
)
# With one of these in its config, from_pretrained builds other layers than the class of transformers does.
_CUSTOM_BUILD_KEYS = ("auto_map", "quantization_config")
_DIFFERENCES_SHOWN = 3


class ExportFolder:
    """What to write for one model.

    Args:
        layout: What the run has recorded of the model.
        tokenizer: The content of the tokenizer's files by their paths, which may be none.

    Attributes:
        names: The path of each file inside the folder.
        weights_name: Which of them holds the weights.
        notes: What to tell the user. `contents` adds to them.

    Raises:
        ResumableError: The model is not one of Hugging Face's, or the run has found an obstacle to its export.
    """

    def __init__(self, layout: Mapping[str, Any], tokenizer: Mapping[str, bytes]) -> None:
        _require_exportable(layout)
        self._layout = layout
        self._has_tokenizer = bool(tokenizer)
        self._is_adapter = "keys" in layout
        self._texts = dict(tokenizer)
        for name, text in layout.get("texts", {}).items():
            self._texts[name] = text.encode()

        self.weights_name: str = layout["file"]
        self.names: list[str] = list(dict.fromkeys([*self._texts, layout["config_file"], self.weights_name]))
        for name in self.names:
            _require_inside(name)

        self.notes: list[str] = []
        if "texts" not in layout:
            lacking = "resized embeddings" if self._is_adapter else "a generation config"
            self.notes.append(
                f"An earlier release saved this checkpoint, so the export lacks {lacking}, if the model had any. To "
                "get everything, load rs.read(run).weights() into the model, and call its save_pretrained."
            )

    def refuse_rivals(self, folder: Path) -> None:
        """Raise if the folder holds files with which the export would load as something else.

        Args:
            folder: Where the export is to go.
        """
        rivals = set(_RIVALS_OF_ADAPTER if self._is_adapter else _RIVALS_OF_MODEL)
        if self._has_tokenizer:
            rivals.update(_RIVALS_OF_TOKENIZER)
        own = {PurePosixPath(name).parts[0] for name in self.names}
        found = sorted(rivals.intersection(list_names(folder)) - own)
        if found:
            raise ResumableError(
                f"{folder} holds {', '.join(found)}, which a loader would mix up with this export. "
                "Name another folder, or move those files away; --force deletes nothing.",
                kind="rival_files",
            )

    def contents(self, weights: Tensors, left_out: list[str]) -> dict[str, bytes | Tensors]:
        """Each file's content by its name, with the weights last.

        Args:
            weights: The model's state dict from the checkpoint.
            left_out: The parameters that the checkpoint does not hold.

        Raises:
            ResumableError: A tensor is missing, or `from_pretrained` would build a model that they do not fit.
        """
        weights, pruned = pruning.apply_masks(weights)
        if pruned:
            self.notes.append(f"Pruning masks were applied to {len(pruned):,} tensors, such as {pruned[0]}.")

        config = dict(self._layout["config"])
        if self._is_adapter:
            tensors = self._adapter_tensors(weights, pruned)
        else:
            _require_none_missing([name for name in left_out if name not in pruned])
            config.pop("transformers_weights", None)  # It names the weights file of the model that was tuned.
            _set_dtype(config, weights)
            tensors = self._model_tensors(weights, config)
        config_text = json.dumps(config, indent=2).encode() + b"\n"
        return {**self._texts, self._layout["config_file"]: config_text, self.weights_name: tensors}

    def _adapter_tensors(self, weights: Tensors, pruned: list[str]) -> Tensors:
        keys = _keys_after_pruning(self._layout["keys"], pruned)
        _require_none_missing([name for name in keys.values() if name not in weights])
        # The key of an adapter's own tensor lacks the adapter's name, so it never ends in the tensor's whole name.
        of_base = [name for key, name in keys.items() if key.endswith(name)]
        if of_base:
            self.notes.append(
                f"The adapter comes with {len(of_base):,} tensors of the base model, such as {of_base[0]}. If your "
                "script added, replaced or resized layers of the base, do so again before you load the adapter: "
                "peft drops a tensor that has no place, and does not say so."
            )
        return {key: weights[name] for key, name in keys.items()}

    def _model_tensors(self, weights: Tensors, config: Mapping[str, Any]) -> Tensors:
        try:
            model = conversion.empty_model(config)
            differences = conversion.differences(weights, model)
            tensors = weights if differences else conversion.to_saved_form(weights, model)
        except Exception as error:  # transformers is not installed, or the class is the user's own.
            self._note_unchecked(f"transformers could not build the model here: {error}")
            return weights
        if differences:
            custom_keys = [key for key in _CUSTOM_BUILD_KEYS if config.get(key)]
            if not custom_keys:
                raise _differs_from_config(type(model).__name__, differences)
            self._note_unchecked(f"the config's {custom_keys[0]} decides which layers the model has")
        return tensors

    def _note_unchecked(self, cause: str) -> None:
        self.notes.append(
            "The tensors keep the model's own names, as with save_pretrained(save_original_format=False), "
            f"because {cause}. Check that they all load, with from_pretrained(..., output_loading_info=True)."
        )


def _keys_after_pruning(keys: Mapping[str, str], pruned: list[str]) -> dict[str, str]:
    """An adapter file's keys, with one ordinary weight for each pruned one, also of the base."""
    originals = {name + pruning.ORIGINAL for name in pruned}
    masks = {name + pruning.MASK for name in pruned}
    plain = {}
    for key, name in keys.items():
        if name in originals:
            plain[key.removesuffix(pruning.ORIGINAL)] = name.removesuffix(pruning.ORIGINAL)
        elif name not in masks:
            plain[key] = name
    for name in sorted(set(pruned) - set(plain.values())):
        is_in_peft_model = name.startswith("base_model.")
        plain[name if is_in_peft_model else PEFT_PREFIX + name] = name
    return plain


def _set_dtype(config: dict[str, Any], weights: Tensors) -> None:
    """from_pretrained casts to the config's type, which is still the base model's after `model.float()`."""
    for tensor in weights.values():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            for key in config.keys() & {"dtype", "torch_dtype"}:
                config[key] = str(tensor.dtype).removeprefix("torch.")
            return  # transformers also takes the first such tensor's type for the model's.


def _differs_from_config(class_name: str, differences: list[str]) -> ResumableError:
    shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
    if len(differences) > _DIFFERENCES_SHOWN:
        shown += f"; and {len(differences) - _DIFFERENCES_SHOWN:,} more"
    return ResumableError(
        f"{class_name}.from_pretrained would not give the trained model, whose layers are not those that its config "
        f"describes: {shown}. Export without --hugging-face, build the model as your script does, and load the file "
        "with model.load_state_dict(safetensors.torch.load_file(path)).",
        kind="model_differs_from_config",
    )


def _require_exportable(layout: Mapping[str, Any]) -> None:
    if not layout:
        raise ResumableError(
            "The model is not one of transformers' or peft's. Export it without --hugging-face.",
            kind="not_hugging_face",
        )
    if "obstacle" in layout:
        raise ResumableError(
            f"The model cannot be exported for Hugging Face, because {layout['obstacle']}. Load "
            "rs.read(run).weights() into the model, and call its save_pretrained.",
            kind="adapter_not_exportable",
        )


def _require_none_missing(missing: list[str]) -> None:
    if missing:
        raise ResumableError(
            f"The export needs {missing[0]}, which leave_out= keeps out of the run's checkpoints. Load "
            "rs.read(run).weights() into the model with strict=False, and call its save_pretrained.",
            kind="left_out_tensor",
        )


def _require_inside(name: str) -> None:
    """A run may have come from anywhere, and must not choose where files are written."""
    if not name.isprintable() or any(part in ("", ".", "..") for part in name.split("/")):
        raise ResumableError(
            f"The run names a file {name!r}, which is no plain path inside the export's folder. "
            "Export it without --hugging-face, which writes only the file that you name.",
            kind="unsafe_file_name",
        )

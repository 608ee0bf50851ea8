"""The files of an export that `from_pretrained` reads."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from resumable.errors import ResumableError
from resumable.storage.files import list_names
from resumable.training.hugging_face.conversion import Tensors, to_checkpoint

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


class ExportFolder:
    """What to write for one model.

    Args:
        layout: What the run has recorded of the model.
        tokenizer: The content of the tokenizer's files by their paths, which may be none.
    """

    def __init__(self, layout: Mapping[str, Any], tokenizer: Mapping[str, bytes]) -> None:
        if not layout:
            raise ResumableError(
                "The model is not one of transformers' or peft's. Export it without --hugging-face.",
                kind="not_hugging_face",
            )
        if "obstacle" in layout:
            raise ResumableError(
                f"The adapter cannot be exported, as {layout['obstacle']}. Load rs.read(run).weights() into the "
                "model, and call its save_pretrained.",
                kind="adapter_not_exportable",
            )
        self._layout = layout
        self._has_tokenizer = bool(tokenizer)
        self._is_adapter = "keys" in layout
        self._texts = dict(tokenizer) | {name: text.encode() for name, text in layout.get("texts", {}).items()}
        self.weights_name: str = layout["file"]
        self.names: list[str] = list(dict.fromkeys([*self._texts, layout["config_file"], self.weights_name]))
        for name in self.names:
            _require_inside(name)
        self.notes: list[str] = []
        if "texts" not in layout:
            lacking = "resized embeddings" if self._is_adapter else "a generation config"
            self.notes.append(
                f"An earlier release saved this bundle, so the export lacks {lacking}, if the model had any. To get "
                "everything, load rs.read(run).weights() into the model, and call its save_pretrained."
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
        if found := sorted(rivals.intersection(list_names(folder)) - own):
            raise ResumableError(
                f"{folder} holds {', '.join(found)}, which a loader would mix up with this export. "
                "Name another folder, or move those files away; --force deletes nothing.",
                kind="rival_files",
            )

    def contents(self, weights: Tensors, left_out: list[str]) -> dict[str, bytes | Tensors]:
        """Each file's content by its name, with the weights last.

        Args:
            weights: The model's state dict from the bundle.
            left_out: The parameters that the bundle does not hold.
        """
        config = dict(self._layout["config"])
        if self._is_adapter:
            keys = self._layout["keys"]
            _require_all([name for name in keys.values() if name not in weights])
            tensors = {key: weights[name] for key, name in keys.items()}
        else:
            _require_all(left_out)
            config.pop("transformers_weights", None)  # It names the weights file of the model that was tuned.
            _set_dtype(config, weights)
            tensors = self._converted(weights, config)
        config_text = json.dumps(config, indent=2).encode() + b"\n"
        return {**self._texts, self._layout["config_file"]: config_text, self.weights_name: tensors}

    def _converted(self, weights: Tensors, config: Mapping[str, Any]) -> Tensors:
        try:
            return to_checkpoint(weights, config)
        except Exception as error:  # transformers is not installed, or the class is the user's own.
            self.notes.append(
                "The tensors keep the model's own names, as with save_pretrained(save_original_format=False), "
                f"because transformers could not build the model here: {error}."
            )
            return weights


def _set_dtype(config: dict[str, Any], weights: Tensors) -> None:
    """from_pretrained casts to the config's type, which is still the base model's after `model.float()`."""
    dtypes = (tensor.dtype for tensor in weights.values() if tensor.is_floating_point() and tensor.element_size() > 1)
    if dtype := next(dtypes, None):  # transformers also takes the first for the model's.
        for key in config.keys() & {"dtype", "torch_dtype"}:
            config[key] = str(dtype).removeprefix("torch.")


def _require_all(missing: list[str]) -> None:
    if missing:
        raise ResumableError(
            f"The export needs {missing[0]}, which leave_out= keeps out of the run's bundles. Load "
            "rs.read(run).weights() into the model with strict=False, and call its save_pretrained.",
            kind="left_out_tensor",
        )


def _require_inside(name: str) -> None:
    """A run may have come from anywhere, and must not choose where files are written."""
    if not name.isprintable() or any(part in ("", ".", "..") for part in name.split("/")):
        raise ResumableError(
            f"The run names a file {name!r}, which is no plain path inside the export's folder.",
            kind="unsafe_file_name",
        )

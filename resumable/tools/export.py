"""Taking a model's weights out of a run: as one safetensors file, or as a folder for `from_pretrained`.

Whatever imports torch or NumPy is imported where it is used, as the command line imports this module for every
command. Weights that are written just as they are stored need no torch at all.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resumable.errors import DamagedBundle, ResumableError
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.run_view import RunView, read_without_torch
from resumable.storage.bundle.index import CheckpointId
from resumable.tools.export_files import check_targets, write_files

if TYPE_CHECKING:
    from resumable.training.hugging_face.folder import ExportFolder

_URL = re.compile(r"(s3|gs|gcs|az|abfs|https?):/")  # A Path has only one slash left after the scheme.


@dataclass(frozen=True)
class ModelWeights:
    """One model's weights, as they were read from a run.

    Args:
        name: The model's name in the run.
        tensors: Its state dict, of torch's tensors or else all of `RawTensor`.
        info: What the manifest says of the checkpoint that they come from. Of an average, that is the newest one.
    """

    name: str
    tensors: dict[str, Any]
    info: dict[str, Any]

    @property
    def left_out(self) -> list[str]:
        """The parameters that `leave_out=` keeps out of the run's checkpoints."""
        all_keys = self.info["settings"].get(f"{self.name}.shapes", ())
        return [key for key in all_keys if key not in self.tensors]


@dataclass(frozen=True)
class Exported:
    """What an export has written.

    Args:
        weights_file: The safetensors file.
        tensor_count: How many tensors it holds.
        notes: What else the user should know, one line each.
    """

    weights_file: Path
    tensor_count: int
    notes: list[str]


def check_output(output: Path, hugging_face: bool, force: bool) -> None:
    """Refuse an output that cannot be written. Call it before the weights are read, which can take minutes.

    Args:
        output: The file or folder that the user has named.
        hugging_face: Whether it is a folder. Its files are checked later, once their names are known.
        force: Whether files that exist may be replaced.
    """
    if _URL.match(str(output)):
        raise ResumableError(
            f"{output} looks like a URL. Export to a local path, and upload that.", kind="export_to_url"
        )
    if not hugging_face:
        check_targets([output], force)


def read_weights(
    run: RunView, chosen: list[int | str], model: str | None, raw: bool, needs_torch: bool = True
) -> ModelWeights:
    """Read a model's weights and the info that belongs to them, even if the run saves and prunes meanwhile.

    Args:
        run: The run.
        chosen: The checkpoints, oldest first, each as "last", "best", a step or a name. Several are averaged.
        model: The model's name, or None for the run's first.
        raw: Whether to read the trained weights even if the run keeps a moving average of them.
        needs_torch: Whether the tensors must be torch's. Otherwise they only are if something has to be computed.

    Raises:
        ResumableError: The run lacks a checkpoint or the model, or the state dict holds more than tensors.
    """

    def read_once() -> ModelWeights:
        tensors = None
        if needs_torch or len(chosen) > 1:
            info = run.info(chosen[-1])
        else:
            info, tensors = read_without_torch(run, chosen[0], model, raw)
        if tensors is None:
            tensors = _load_with_torch(run, chosen[:-1], _checkpoint_id(info), model, raw)
        return ModelWeights(model or next(iter(info["models"])), tensors, info)

    return retry_after_pruning([run.path], read_once)


def _load_with_torch(
    run: RunView, earlier: list[int | str], newest: CheckpointId, model: str | None, raw: bool
) -> dict[str, Any]:
    try:
        # By its name, as a live run's "last" or "best" may have moved since the info was read.
        tensors = run.weights([*earlier, newest.name], model, raw=raw)
    except ResumableError as error:
        if newest in Checkpoints(run.path).committed():
            raise
        # This is the error that `retry_after_pruning` answers by reading again.
        raise DamagedBundle(
            f"The checkpoint {newest.name} of {run.path} went missing while it was read. "
            "`resumable verify` lists the sound ones."
        ) from error
    _require_only_tensors(tensors)
    return tensors


def export_safetensors(run: RunView, weights: ModelWeights, file: Path, force: bool) -> Exported:
    """Write weights as one safetensors file, which loads strictly into the plain model.

    Args:
        run: The run that they come from.
        weights: From `read_weights`.
        file: The file to write.
        force: Whether it may be replaced if it exists.
    """
    notes = _warnings(run, weights.tensors)
    write_files(file.parent, {file.name: weights.tensors}, force)
    if left_out := weights.left_out:
        notes.append(f"The file lacks the {len(left_out):,} parameters of leave_out=, such as {left_out[0]}.")
    return Exported(file, len(weights.tensors), notes)


def export_hugging_face(run: RunView, weights: ModelWeights, folder: Path, force: bool) -> Exported:
    """Write a model or an adapter, with its config and tokenizer, as transformers or peft would save it.

    Args:
        run: The run that the weights come from.
        weights: From `read_weights`, with `needs_torch`.
        folder: The folder to write into.
        force: Whether files that exist may be replaced.
    """
    warnings = _warnings(run, weights.tensors)
    plan = _plan_hugging_face_folder(run, weights)
    plan.refuse_rivals(folder)
    check_targets([folder / name for name in plan.names], force)
    contents = plan.contents(weights.tensors, weights.left_out)
    write_files(folder, contents, force)
    other_files = [name for name in contents if name != plan.weights_name]
    notes = [f"Beside them: {', '.join(other_files)}.", *warnings, *plan.notes]
    return Exported(folder / plan.weights_name, len(contents[plan.weights_name]), notes)


def _checkpoint_id(info: dict[str, Any]) -> CheckpointId:
    # The weights that a `break` leaves come without a place in the data.
    return CheckpointId(info["start"], info["step"], weights_only="next_batch" not in info)


def _plan_hugging_face_folder(run: RunView, weights: ModelWeights) -> "ExportFolder":
    from resumable.training.hugging_face.folder import ExportFolder

    layout = weights.info.get("hugging_face", {}).get(weights.name, {})
    if not layout.get("has_tokenizer"):
        return ExportFolder(layout, {})
    tokenizer = _read_tokenizer(run, _checkpoint_id(weights.info), weights.name)
    plan = ExportFolder(layout, tokenizer)
    if not tokenizer:
        plan.notes.append("The tokenizer is missing, as the loop was left before the run had saved a whole checkpoint.")
    return plan


def _read_tokenizer(run: RunView, preferred: CheckpointId, model: str) -> dict[str, bytes]:
    """The content of the tokenizer's files by their paths. There are none if no checkpoint holds them."""
    from resumable.storage.bundle.reader import Bundle
    from resumable.training.hugging_face.tokenizer import stored_files

    checkpoints = Checkpoints(run.path)

    def read_once() -> dict[str, bytes]:
        complete = [checkpoint for checkpoint in checkpoints.committed() if not checkpoint.weights_only]
        if not complete:
            return {}
        # The newest stands in for a checkpoint that holds only weights, or that a live run has pruned meanwhile.
        source = preferred if preferred in complete else complete[0]
        files = stored_files(Bundle(checkpoints.path(source)), model)
        return {path: data.numpy().tobytes() for path, data in files.items()}

    return retry_after_pruning([run.path], read_once)


def _require_only_tensors(state_dict: dict[str, Any]) -> None:
    from resumable.storage.bundle import tensor_file

    for name, value in state_dict.items():
        if not tensor_file.can_hold(value):
            raise ResumableError(
                f"A safetensors file cannot hold {name}, which is in the model's state dict. "
                "Read it with rs.read(run).weights().",
                kind="not_a_tensor",
            )


def _warnings(run: RunView, tensors: dict[str, Any]) -> list[str]:
    """Reasons why these may not be the weights that the user is after."""
    warnings = []
    status = run.status
    if status == "running":
        warnings.append("Warning: the run is still going.")
    elif status not in ("completed", "early_stopped"):
        cause = run.cause or "its ledger records no end"
        warnings.append(f"Warning: the run has not finished. Its status is {status}: {cause}")
    corrupt = [name for name, tensor in tensors.items() if not _is_finite(tensor)]
    if corrupt:
        warnings.append(f"Warning: {len(corrupt):,} tensors have values that are not finite, the first {corrupt[0]}.")
    return warnings


def _is_finite(tensor: Any) -> bool:
    from resumable.storage.bundle.raw_tensor import RawTensor

    if isinstance(tensor, RawTensor):
        return tensor.is_finite()
    from resumable.storage.bundle.tensor_file import to_raw

    return to_raw(tensor).is_finite()

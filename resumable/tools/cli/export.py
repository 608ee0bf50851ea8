"""`resumable export`"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resumable.errors import ResumableError
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.run_view import RunView, read
from resumable.storage.bundle.index import CheckpointId
from resumable.terminal_text import printable
from resumable.tools.export_files import check_targets, write_files

if TYPE_CHECKING:
    from resumable.training.hugging_face.folder import ExportFolder


def export(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    output: Annotated[Path, typer.Argument(help="The safetensors file to write, or with --hugging-face a folder.")],
    which: Annotated[
        str | None, typer.Option(help='"last" (the default), "best", a step, or a bundle\'s name.')
    ] = None,
    average: Annotated[int | None, typer.Option(min=1, help="Average this many of the best, or last, bundles.")] = None,
    by: Annotated[
        str | None, typer.Option(help="The score that says which are best, if not the monitored one.")
    ] = None,
    mode: Annotated[str, typer.Option(help='Whether the "min" or the "max" of --by is best.')] = "min",
    model: Annotated[str | None, typer.Option(help="Which model, if the run has several.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="The trained weights, not their moving average.")] = False,
    hugging_face: Annotated[
        bool, typer.Option("--hugging-face", help="As peft or transformers would save it.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
) -> None:
    """Write a model's weights as one safetensors file, which loads strictly into the plain model."""
    if by and not average:
        raise ResumableError("--by goes with --average.", kind="conflicting_options")
    if re.match(r"(s3|gs|gcs|az|abfs|https?):/", str(output)):
        raise ResumableError(
            f"{output} looks like a URL. Export to a local path, and upload that.", kind="export_to_url"
        )
    if not hugging_face:
        check_targets([output], force)  # Before any weights are read, which can take minutes.

    view = read(run)
    chosen: list[int | str] = view.choose(average, which or "best", by, mode) if average else [which or "last"]
    info, weights = _read_bundles(view, chosen, model, raw)
    name = model or next(iter(info["models"]))
    left_out = [key for key in info["settings"].get(f"{name}.shapes", ()) if key not in weights]
    _require_tensors(weights)

    notes = _doubts(view, weights)
    if hugging_face:
        folder = _hugging_face_folder(view, info, name)
        folder.refuse_rivals(output)
        check_targets([output / file for file in folder.names], force)
        contents = folder.contents(weights, left_out)
        write_files(output, contents, force)
        notes += folder.notes
        written = output / folder.weights_name
        count = len(contents.pop(folder.weights_name))
        notes.insert(0, f"Beside them: {', '.join(contents)}.")
    else:
        write_files(output.parent, {output.name: weights}, force)
        if left_out:
            notes.append(f"The file lacks the {len(left_out):,} parameters of leave_out=, such as {left_out[0]}.")
        written = output
        count = len(weights)

    origin = f"the mean of steps {', '.join(map(str, chosen))}" if len(chosen) > 1 else f"from step {info['step']:,}"
    summary = f"Wrote {count:,} tensors to {written}, {written.stat().st_size / 1e6:,.1f} MB. They are {origin}."
    for line in [summary, *notes]:
        print(printable(line))


def _read_bundles(
    view: RunView, chosen: list[int | str], model: str | None, raw: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The info of the newest chosen bundle, and the weights. A live run's "last" may move between the two reads."""
    while True:
        info = view.info(chosen[-1])
        entry = _entry(info)
        try:
            return info, view.weights([*chosen[:-1], entry.name], model, raw=raw)
        except ResumableError:
            if entry in Checkpoints(view.path).committed() or _entry(view.info(chosen[-1])) == entry:
                raise


def _entry(info: dict[str, Any]) -> CheckpointId:
    # The weights that a `break` leaves come without a place in the data.
    return CheckpointId(info["start"], info["step"], weights_only="layout" not in info)


def _hugging_face_folder(view: RunView, info: dict[str, Any], name: str) -> "ExportFolder":
    from resumable.training.hugging_face.folder import ExportFolder

    layout = info.get("hugging_face", {}).get(name, {})
    if not layout.get("has_tokenizer"):
        return ExportFolder(layout, {})
    folder = ExportFolder(layout, tokenizer := _tokenizer(view, _entry(info), name))
    if not tokenizer:
        folder.notes.append("The tokenizer is missing, as the loop was left before the run had saved a whole bundle.")
    return folder


def _tokenizer(view: RunView, entry: CheckpointId, name: str) -> dict[str, bytes]:
    from resumable.storage.bundle.reader import Bundle
    from resumable.training.hugging_face.tokenizer import stored_files

    catalogue = Checkpoints(view.path)

    def load() -> dict[str, bytes]:
        # A bundle that holds only weights, or that a live run has pruned meanwhile, makes do with the newest.
        whole = [each for each in catalogue.committed() if not each.weights_only]
        if not whole:
            return {}
        files = stored_files(Bundle(catalogue.path(entry if entry in whole else whole[0])), name)
        return {path: data.numpy().tobytes() for path, data in files.items()}

    return retry_after_pruning([view.path], load)


def _require_tensors(weights: dict[str, Any]) -> None:
    from resumable.storage.bundle import tensor_file

    if others := [name for name, value in weights.items() if not tensor_file.can_hold(value)]:
        raise ResumableError(
            f"A safetensors file cannot hold {others[0]}. Read it with rs.read(run).weights().", kind="not_a_tensor"
        )


def _doubts(view: RunView, weights: dict[str, Any]) -> list[str]:
    """Reasons why these may not be the weights that the user is after."""
    doubts = []
    status = view.status
    if status == "running":
        doubts.append("Warning: the run is still going.")
    elif status not in ("completed", "early_stopped"):
        cause = view.cause or "its ledger records no end"
        doubts.append(f"Warning: the run has not finished. Its status is {status}: {cause}")
    if spoilt := [name for name, tensor in weights.items() if not _is_finite(tensor)]:
        doubts.append(f"Warning: {len(spoilt):,} tensors have values that are not finite, the first {spoilt[0]}.")
    return doubts


def _is_finite(tensor: Any) -> bool:
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1  # torch has no isfinite for some of them.
    return bool((tensor.float() if is_float8 else tensor).isfinite().all())

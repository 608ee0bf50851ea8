"""`resumable export`: write a model's weights for use outside the run."""

from pathlib import Path
from typing import Annotated

import typer

from resumable.errors import ResumableError
from resumable.history.run_view import read
from resumable.terminal_text import printable
from resumable.tools.export import check_output, export_hugging_face, export_safetensors, read_weights


def export(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    output: Annotated[Path, typer.Argument(help="The safetensors file to write, or with --hugging-face a folder.")],
    which: Annotated[
        str | None, typer.Option(help='"last" (the default), "best", a step, or a checkpoint\'s name.')
    ] = None,
    average: Annotated[
        int | None, typer.Option(min=1, help="Average this many of the best, or last, checkpoints.")
    ] = None,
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
        raise ResumableError(
            f"--by goes with --average. For the one best checkpoint by that score, write --by {by} --average 1.",
            kind="conflicting_options",
        )
    check_output(output, hugging_face, force)

    view = read(run)
    chosen: list[int | str] = view.choose(average, which or "best", by, mode) if average else [which or "last"]
    weights = read_weights(view, chosen, model, raw, needs_torch=hugging_face)
    if hugging_face:
        exported = export_hugging_face(view, weights, output, force)
    else:
        exported = export_safetensors(view, weights, output, force)

    if len(chosen) > 1:
        origin = f"the mean of steps {', '.join(map(str, chosen))}"
    else:
        origin = f"from step {weights.info['step']:,}"
    file = exported.weights_file
    megabytes = file.stat().st_size / 1e6
    summary = f"Wrote {exported.tensor_count:,} tensors to {file}, {megabytes:,.1f} MB. They are {origin}."
    for line in [summary, *exported.notes]:
        print(printable(line))

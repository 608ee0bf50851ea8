"""`resumable export`"""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from resumable.errors import ResumableError
from resumable.view import read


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
    from resumable.bundle import tensorfile

    view, layout = read(run), dict[str, Any]()
    if hugging_face:
        layouts = view.starts[-1]["hugging_face"]
        if not (layout := layouts.get(model or next(iter(layouts), ""))):
            raise ResumableError("The model is not one of transformers' or peft's.")
        output = output / layout["file"]
    if output.is_dir() or (output.exists() and not force):
        raise ResumableError(f"{output} exists. Name another file, or pass --force to replace a file.")
    if by and not average:
        raise ResumableError("--by goes with --average.")
    chosen: list[int | str] = view.choose(average, which or "best", by, mode) if average else [which or "last"]
    weights = view.weights(chosen, model, raw=raw)
    if "keys" in layout:
        weights = {key: weights[name] for key, name in layout["keys"].items()}
    if others := [name for name, value in weights.items() if not tensorfile.can_hold(value)]:
        raise ResumableError(f"A safetensors file cannot hold {others[0]}. Read it with rs.read(run).weights().")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        tensorfile.write(Path(scratch) / "weights", weights)
        (Path(scratch) / "weights").replace(output)
    if layout:
        output.with_name(layout["config_file"]).write_text(json.dumps(layout["config"], indent=2))
    source = f" They are the mean of steps {', '.join(map(str, chosen))}." if average else ""
    print(f"Wrote {len(weights):,} tensors to {output}, {output.stat().st_size / 1e6:,.1f} MB.{source}")

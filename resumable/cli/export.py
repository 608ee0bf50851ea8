"""`resumable export`"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from resumable.errors import ResumableError
from resumable.view import read


def export(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    output: Annotated[Path, typer.Argument(help="The safetensors file to write.")],
    which: Annotated[str, typer.Option(help='"last", "best", a step, or a bundle\'s name.')] = "last",
    model: Annotated[str | None, typer.Option(help="Which model, if the run has several.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a model's weights as one safetensors file, which loads strictly into the plain model."""
    from resumable.bundle import tensorfile

    if output.is_dir() or (output.exists() and not force):
        raise ResumableError(f"{output} exists. Name another file, or pass --force to replace a file.")
    weights = read(run).weights(which, model)
    if others := [name for name, value in weights.items() if not tensorfile.can_hold(value)]:
        raise ResumableError(f"A safetensors file cannot hold {others[0]}. Read it with rs.read(run).weights().")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        tensorfile.write(Path(scratch) / "weights", weights)
        (Path(scratch) / "weights").replace(output)
    print(f"Wrote {len(weights):,} tensors to {output}, {output.stat().st_size / 1e6:,.1f} MB.")

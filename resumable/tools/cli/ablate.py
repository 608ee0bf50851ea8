"""`resumable ablate`: run a study's variants over seeds."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from resumable.errors import ResumableError
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable


def ablate(
    study: Annotated[str, typer.Argument(help="The study's folder.")],
    command: Annotated[list[str], typer.Argument(help="After `--`: the command, with {out}, {seed} and each {name}.")],
    seeds: Annotated[str, typer.Option(help="Such as 1,2,3 or 1-5. Every variant runs with each.")],
    vary: Annotated[list[str] | None, typer.Option(help="Such as lr=0.01,0.001. Repeat it for a grid.")] = None,
    variants: Annotated[Path | None, typer.Option(help="A YAML file of named variants, in place of --vary.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Cells at a time: by default 1, or on Slurm all.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Of each cell, for the study's whole life.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Of each cell: by default 1 if there are any here.")] = None,
    fork: Annotated[str | None, typer.Option(help="Fork each cell from this run. It may hold {seed}.")] = None,
    fork_at: Annotated[str, typer.Option(help='The checkpoint to fork from: "last", "best", or a step.')] = "last",
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the cells as an array.")] = False,
    sbatch: Annotated[list[str] | None, typer.Option(help="An option for Slurm, such as partition=gpu.")] = None,
    wait: Annotated[bool, typer.Option(help="Wait for Slurm's jobs to end.")] = True,
) -> None:
    """Run variants over seeds: resumable ablate STUDY --seeds 1-3 --vary lr=0.1,0.01 -- COMMAND"""
    from resumable.tools.study import design, launch
    from resumable.tools.study.folder import Study

    if "://" in study:
        raise ResumableError(
            f"A study's folder is on a file system, and not a URL such as {Redactor(None).value(study)}. "
            "Name a local folder, or one that the cluster shares.",
            kind="study_in_object_store",
        )
    if vary and variants:
        raise ResumableError(
            f"Give either --vary or --variants, not both. To combine them, list every variant in {variants}.",
            kind="conflicting_options",
        )
    if (sbatch or not wait) and not slurm:
        raise ResumableError(
            "--sbatch and --no-wait go with --slurm. Add --slurm, or leave them out to run on this machine.",
            kind="conflicting_options",
        )
    if fork_at != "last" and not fork:
        raise ResumableError(
            f"--fork-at goes with --fork. Add --fork RUN, to say which run has the checkpoint {fork_at!r}.",
            kind="conflicting_options",
        )

    path = Path(study).expanduser()
    typed = Study(
        path=path,
        command=command,
        variants=design.read_variants(variants) if variants else design.grid(vary or []),
        seeds=sorted(design.parse_seeds(seeds)),
        threads=threads or launch.default_threads(path),
        fork=fork,
        fork_at=fork_at,
    )
    if slurm:
        exit_code = launch.run_on_slurm(typed, jobs, gpus, sbatch or [], wait, _say)
    else:
        exit_code = launch.run_here(typed, jobs or 1, gpus, _say)
    raise typer.Exit(exit_code)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The cells still need their launcher when the terminal has gone.
        print(printable(text), flush=True)

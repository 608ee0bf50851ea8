"""`rs.protect`: the one call that makes an existing script exact."""

from os import PathLike
from typing import Any, Unpack, overload

from resumable.errors import ResumableError
from resumable.integrations import process_end
from resumable.integrations.loops.run import ProtectedRun
from resumable.integrations.options import ProtectOptions, check_options
from resumable.integrations.randomness import seed_for_building
from resumable.lifecycle.reproduction_plan import Scratch
from resumable.objects.ownership import package_of
from resumable.storage.files import locate


@overload
def protect(target: str | PathLike[str], **options: Unpack[ProtectOptions]) -> ProtectedRun: ...  # type: ignore[overload-overlap]


@overload
def protect(target: object, path: str | PathLike[str] | None = None, **options: Unpack[ProtectOptions]) -> None: ...


def protect(
    target: Any, path: str | PathLike[str] | None = None, **options: Unpack[ProtectOptions]
) -> ProtectedRun | None:
    """Make a script that you already have resume with identical results. It replaces your checkpointing code.

    For a plain loop, call it near the top of the script, and wrap each `for` loop of the training in `run.loop`. The
    run finds the models, optimizers and variables by itself. For a Trainer, call it before `train` or `fit`.

    Args:
        target: The run's folder or URL; or a `Trainer` of transformers or of Lightning.
        path: For a Trainer, the run's folder or URL. By default it is the Trainer's own output folder.
        **options: Any of the following.

    Keyword Args:
        track: A dict of further objects to save, by name. A `Path` stands for a file that the loop appends to.
        leave_out: Names of variables, or patterns such as "model.*.cache", that are neither saved nor restored.
        seed: Governs all random numbers. By default it is what the script gives to `torch.manual_seed`, or else 0.
        seeds: As for `Run`.
        config: A dict, `argparse.Namespace` or dataclass. It is stored, and a resume under another is refused.
        resume: As for `Run`, but True by default.
        may_change: The names of settings that differ from the saved ones on purpose, such as ["lr"].
        deterministic: As for `Run`.
        device: Where the script computes. By default, where its models are.
        time_limit: Such as "4h". The run saves and exits with 75 in time before it has passed.
        timeout: As for `Run`.
        max_bad_samples: As for `Run`.
        storage_options: For the object store's client, such as its credentials.
        trackers: `rs.Tracker`s such as `rs.WandB`, beside TensorBoard.
        verbose: Whether to say what is protected, and where the run starts and ends.
        save_every: A number of steps, or a time. By default it follows what a save costs, as for `Run.steps`.
        keep_last: How many of the newest checkpoints to keep.
        keep_best: How many of the best to keep.
        monitor: The logged value that says what is best, by default "valid/loss".
        mode: "min", the default, or "max".
        log_every: The steps between the points of the training curves.
        settings: A dict of further values that a resume must not change unasked.

    Returns:
        For a folder, the run. For a Trainer, None.

    Example:
        >>> run = rs.protect("runs/own", verbose=False)
        >>> model = nn.Linear(1, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> loader = torch.utils.data.DataLoader(torch.randn(16, 1), batch_size=4, shuffle=True)
        >>> for epoch in run.loop(range(2)):
        ...     for x in run.loop(loader):
        ...         optimizer.zero_grad()
        ...         (model(x) - 2 * x).square().mean().backward()
        ...         optimizer.step()
        >>> run.close()
        >>> rs.read("runs/own").progress.step
        8
    """
    check_options(options)
    process_end.close_idle_runs()
    packages = {package_of(cls) for cls in type(target).__mro__ if cls.__name__ == "Trainer"}
    if isinstance(target, str | PathLike) and path is None:
        if scratch := Scratch.of_this_process():  # Now, as the script's next lines may write to the folder.
            scratch.require_inside(locate(target, options.get("storage_options")))
        seed_for_building(options)
        return ProtectedRun(target, options)
    # Each imports its library, which the script has imported already.
    if "transformers" in packages:
        from resumable.integrations.hugging_face import protect_trainer

        protect_trainer(target, path, options)
    elif packages & {"lightning", "pytorch_lightning"}:
        from resumable.integrations.lightning import protect_lightning

        seed_for_building(options)  # The Trainer of transformers does so itself.
        protect_lightning(target, path, options)
    else:
        raise ResumableError(
            "rs.protect takes one folder, or a Trainer of transformers or Lightning, but got a "
            f'{type(target).__name__}. For your own loop, write run = rs.protect("runs/a"), and use run.loop(...).',
            kind="cannot_protect",
        )
    return None

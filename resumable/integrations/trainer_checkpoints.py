"""The `checkpoint-N` folders that a Trainer of transformers writes for itself, and that its own tools load."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.trainer_utils import rotate_checkpoints

from resumable.distributed.process_group import World
from resumable.storage.files import list_names, sync

_NAME = re.compile(r"checkpoint-(\d+)")
_WRITTEN_LAST = "trainer_state.json"


def newest_whole(folder: str) -> str | None:
    """The newest checkpoint in a Trainer's output `folder` that was written to its end, if there is one."""
    matches = filter(None, map(_NAME.fullmatch, list_names(Path(folder))))
    paths = [Path(folder, match[0]) for match in sorted(matches, key=lambda match: int(match[1]), reverse=True)]
    return next((str(path) for path in paths if (path / _WRITTEN_LAST).is_file()), None)


@contextlib.contextmanager
def staged(trainer: Any, world: World) -> Iterator[None]:
    """On every rank of the `world`, surround a save of a `trainer`, so that its folder appears whole or not at all."""
    args = trainer.args
    folder = Path(args.output_dir)
    staging = folder / ".saving"
    world.together(lambda: shutil.rmtree(staging, ignore_errors=True) if args.should_save else None)
    pushes_to_hub = args.push_to_hub
    trainer._get_output_dir = lambda trial: str(staging)
    args.push_to_hub = False
    try:
        yield
    finally:
        del trainer._get_output_dir
        args.push_to_hub = pushes_to_hub

    name = f"checkpoint-{trainer.state.global_step}"
    if trainer.state.best_global_step == trainer.state.global_step:
        trainer.state.best_model_checkpoint = os.path.join(args.output_dir, name)
    world.gather(None)  # Each rank writes a file of its own.
    world.together(lambda: _publish(trainer, staging / name, folder / name) if args.should_save else None)
    if pushes_to_hub:
        trainer._push_from_checkpoint(str(folder / name))


def _publish(trainer: Any, draft: Path, target: Path) -> None:
    trainer.state.save_to_json(draft / _WRITTEN_LAST)
    for path in draft.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    if target.exists():  # From before a kill, after which these steps have run again.
        target.rename(draft.with_name("replaced"))
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(draft.parent)
    rotate_checkpoints(
        output_dir=str(target.parent),
        save_total_limit=trainer.args.save_total_limit,
        best_model_checkpoint=trainer.state.best_model_checkpoint,
        use_mtime=False,
    )

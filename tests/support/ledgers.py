"""Runs that consist of a ledger alone."""

import math

from resumable.history.ledger import storable
from resumable.history.progress import Progress
from resumable.storage.checked_json import FORMAT, seal


def write_run(path, scores, seed=1, status="completed", cause="", settings=None, closing=None, breaks=(), **opening):
    """One step for each of `scores`, which are its valid/loss. `breaks` are the steps after which it was preempted."""
    settings = {"seed": seed, "config.seed": seed, "config.out": str(path), "train.batch_size": 8} | (settings or {})
    settings = {"monitor": "valid/loss", "mode": "min"} | settings
    (path / "ledger").mkdir(parents=True)
    progress, ends = Progress(), [*breaks, len(scores)]
    for start, end in enumerate(ends, 1):
        first = {"kind": "start", "format": FORMAT, "time": 0, "cause": "", "parent": start - 1, "notes": []}
        first |= {"settings": settings, "total_steps": len(scores), "progress": dict(vars(progress))}
        first |= {"incidental": ["config.out", "config.workers"]} | opening
        records = [first]
        for score in scores[progress.step : end]:
            values = storable({"train/loss": 2 * score, "valid/loss": score})
            step = {"kind": "step", "step": progress.step + 1, "samples": 8, "weight": 8, "seconds": 0}
            step |= {"values": values} | ({"skipped": {}} if math.isnan(score) else {})
            records.append(step)
            progress.advance(step)
            if score < (float("inf") if progress.best_score is None else progress.best_score):
                progress.best_score, progress.best_step = score, progress.step
        if closing and start == len(ends):
            records.append({"kind": "closing", "step": end, "values": closing, "progress": vars(progress)})
        if ending := status if start == len(ends) else "preempted":
            stop = {"kind": "stop", "status": ending, "cause": cause, "time": 0, "scores": closing or {}}
            records.append(stop | {"progress": vars(progress)})
        (path / "ledger" / f"start-{start:04d}.jsonl").write_bytes(b"".join(map(seal, records)))
    return path

"""`resumable status`: show where a run is."""

import json
from datetime import datetime
from typing import Annotated, Any

import typer

from resumable.history.ledger import Ledger
from resumable.history.run_view import RunView, read
from resumable.history.trackers.console import duration
from resumable.history.wall_time import wall_time
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable

_STARTS_SHOWN = 10

_Row = tuple[str, str]  # A label, and its text.


def status(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where a run is, its best score, its checkpoints, and each start and stop."""
    view = read(run)
    with well_formed(view.path / "ledger"):
        summary = Redactor(None).value(_summary(view))  # An earlier release may have stored a credential.
        print(json.dumps(summary, indent=2) if as_json else _as_text(summary))


def _summary(view: RunView) -> dict[str, Any]:
    """What --json prints, and what the text is made from."""
    starts = view.starts
    latest = starts[-1] if starts else {}
    return {
        "path": str(view.path),
        "status": view.status,
        "cause": view.cause,
        "parent": view.parent,
        "progress": vars(view.progress),
        "total_steps": latest.get("total_steps"),
        "monitor": latest.get("settings", {}).get("monitor"),
        "bundles": view.bundles,
        "models": latest.get("models"),
        "environment": latest.get("environment"),
        "inexact_kernels": view.inexact_kernels,
        "wall_time": wall_time(Ledger(view.path))._asdict(),
        "starts": [_start_summary(start) for start in starts],
    }


def _start_summary(start: dict[str, Any]) -> dict[str, Any]:
    summary = {key: start[key] for key in ("start", "time", "cause", "notes")}
    stop = start["stop"]
    if stop:
        stop = {key: stop[key] for key in ("time", "status", "cause")}
    summary["stop"] = stop
    return summary


def _as_text(summary: dict[str, Any]) -> str:
    rows = [*_overview_rows(summary), *_start_rows(summary)]
    return "\n".join(printable(f"{label:<10}{text}") for label, text in rows)


def _overview_rows(summary: dict[str, Any]) -> list[_Row]:
    progress = summary["progress"]
    state = [part for part in (summary["status"], summary["cause"]) if part]
    step = f"{progress['step']:,}"
    if summary["total_steps"]:
        step += f" of {summary['total_steps']:,}"
    seen = f"{progress['samples']:,} samples, weight {progress['weight']:,.0f}, in {duration(progress['seconds'])}"
    rows = [
        ("run", summary["path"]),
        ("status", ": ".join(state)),
        ("step", step),
        ("epochs", f"{progress['epoch']:,} finished, and {progress['cur_step']:,} steps"),
        ("updates", f"{progress['updates']:,} applied, {progress['skipped_steps']:,} skipped"),
        ("seen", seen),
    ]
    if parent := summary["parent"]:
        rows.append(("fork of", f"{parent['path']}, at step {parent['step']:,}"))
    if progress["best_step"] is not None:
        rows.append(("best", f"{summary['monitor']} {progress['best_score']:.5g} at step {progress['best_step']:,}"))
    if environment := summary["environment"]:
        devices = f"{environment['ranks']} x {environment['device']}"
        rows.append(("runs on", f"{devices}, {environment['engine']}, torch {environment['torch']}"))
    if kernels := summary["inexact_kernels"]:
        rows.append(("bits", f"cannot be promised, as there is no deterministic form of {', '.join(kernels)}"))
    if total := sum(summary["wall_time"].values()):
        rows += _time_rows(summary["wall_time"], total)
    rows.append(("bundles", ", ".join(summary["bundles"]) or "none yet"))
    return rows


def _time_rows(seconds: dict[str, float], total: float) -> list[_Row]:
    shares = [
        f"{name.replace('_', ' ').replace('start up', 'start-up')} {each / total:.1%}" for name, each in seconds.items()
    ]
    return [("time", f"{duration(total)} in all: {', '.join(shares[:2])},"), ("", ", ".join(shares[2:]))]


def _start_rows(summary: dict[str, Any]) -> list[_Row]:
    rows = []
    starts = summary["starts"]
    for start in starts[-_STARTS_SHOWN:]:
        if stop := start["stop"]:
            ending = f"{stop['status']}: {stop['cause']}"
        elif summary["status"] == "running" and start is starts[-1]:
            ending = "running"
        else:
            ending = "killed"
        began = datetime.fromtimestamp(start["time"]).strftime("%Y-%m-%d %H:%M:%S")
        rows.append((f"start {start['start']}", f"{began}  {start['cause']}; {ending}"))
        rows += [("", note) for note in start["notes"]]
    return rows

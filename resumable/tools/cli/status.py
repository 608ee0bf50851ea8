"""`resumable status`"""

import json
from datetime import datetime
from typing import Annotated, Any

import typer

from resumable.history.run_view import RunView, read
from resumable.history.trackers.console import duration
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable

_STARTS_SHOWN = 10


def status(
    run: Annotated[str, typer.Argument(help="The run's folder or URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where a run is, its best score, its bundles, and each start and stop."""
    view = read(run)
    with well_formed(view.path / "ledger"):
        summary = Redactor(None).value(_summary(view))  # An earlier release may have stored a credential.
        print(json.dumps(summary, indent=2) if as_json else _text(summary))


def _summary(view: RunView) -> dict[str, Any]:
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
        "starts": [
            {
                **{key: start[key] for key in ("start", "time", "cause", "notes")},
                "stop": start["stop"] and {key: start["stop"][key] for key in ("time", "status", "cause")},
            }
            for start in starts
        ],
    }


def _text(summary: dict[str, Any]) -> str:
    progress, total, where = summary["progress"], summary["total_steps"], summary["environment"]
    rows = [
        ("run", summary["path"]),
        ("status", ": ".join(filter(None, (summary["status"], summary["cause"])))),
        ("step", f"{progress['step']:,}" + (f" of {total:,}" if total else "")),
        ("epochs", f"{progress['epoch']:,} finished, and {progress['cur_step']:,} steps"),
        ("updates", f"{progress['updates']:,} applied, {progress['skipped_steps']:,} skipped"),
        (
            "seen",
            f"{progress['samples']:,} samples, weight {progress['weight']:,.0f}, in {duration(progress['seconds'])}",
        ),
    ]
    if parent := summary["parent"]:
        rows.append(("fork of", f"{parent['path']}, at step {parent['step']:,}"))
    if progress["best_step"] is not None:
        rows.append(("best", f"{summary['monitor']} {progress['best_score']:.5g} at step {progress['best_step']:,}"))
    if where:
        rows.append(("runs on", f"{where['ranks']} x {where['device']}, {where['engine']}, torch {where['torch']}"))
    rows.append(("bundles", ", ".join(summary["bundles"]) or "none yet"))
    for start in summary["starts"][-_STARTS_SHOWN:]:
        if stop := start["stop"]:
            ending = f"{stop['status']}: {stop['cause']}"
        else:
            ending = "running" if summary["status"] == "running" and start is summary["starts"][-1] else "killed"
        began = datetime.fromtimestamp(start["time"]).strftime("%Y-%m-%d %H:%M:%S")
        rows.append((f"start {start['start']}", f"{began}  {start['cause']}; {ending}"))
        rows += [("", note) for note in start["notes"]]
    return "\n".join(printable(f"{label:<10}{text}") for label, text in rows)

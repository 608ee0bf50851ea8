"""Requests to a live run, as files in its folder, so that they reach it from any machine."""

from pathlib import Path

from resumable.storage import delete, names, publish

_REQUESTS = {"save", "stop"}


def send(run: Path, request: str) -> None:
    publish(run / "requests" / request, b"")


def waiting(run: Path) -> set[str]:
    return _REQUESTS.intersection(names(run / "requests"))


def take(run: Path) -> set[str]:
    requests = waiting(run)
    for request in requests:
        delete(run / "requests" / request)
    return requests

"""Keeps credentials out of what a run stores and shows."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"

# Not every "token": `pad_token` and `max_tokens` are settings.
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|credentials?|(secret|api|access|account|private)_?key(_id)?|connection_string"
    r"|(hf|hub|wandb|github|auth|access|session|api|sas|bearer)_?token)$",
    re.IGNORECASE,
)
_IN_URL = re.compile(
    r"(?<=://)[^/\s:@]+:[^\s@]+(?=@)|(?<=[?&])(?:[\w-]*(?:signature|credential|token)|sig)=[^&\s]+", re.I
)
_SHORTEST = 8  # Hiding every "1" or "test" would hide settings.


class Redactor:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        known = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        self._known = [value for value in [*known, *_secrets_in(storage_options or {})] if len(value) >= _SHORTEST]

    def text(self, text: str) -> str:
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return _IN_URL.sub(HIDDEN, text)

    def value(self, value: Any, name: str = "") -> Any:
        """A JSON value without its secrets, which are thereby free to change."""
        if isinstance(value, dict):
            return {key: self.value(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if not isinstance(value, str):
            return value
        return HIDDEN if _SECRET_NAME.search(name) or ".storage_options." in name else self.text(value)


def _secrets_in(options: Mapping[str, Any]) -> list[str]:
    secrets = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            secrets += _secrets_in(value)
        elif isinstance(value, str) and (name in ("key", "token") or _SECRET_NAME.search(name)):
            secrets.append(value)
    return secrets

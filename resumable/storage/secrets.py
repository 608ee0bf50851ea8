"""Keeps credentials out of what a run stores and shows.

Whatever format 1 has hidden stays hidden, and in the same way. Settings that were stored at any time can therefore be
passed through a `Redactor` and compared with the present ones.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from resumable.storage.credential_names import LONGEST_NAME, is_credential, may_name_credential
from resumable.storage.credential_values import looks_opaque, without_scheme
from resumable.storage.credentials_in_text import HIDDEN, is_secret_argument, is_secret_pair, named_credentials

__all__ = ["HIDDEN", "Redactor", "is_secret_section"]

_SHORTEST = 8  # Hiding every "1" or "test" would hide settings.
_MOST_REMEMBERED = 100  # Each is looked for in every string, so a limit keeps the time linear.

# Any string under such a name is hidden, whatever it looks like.
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|credentials?|(secret|api|access|account|private)_?key(_id)?|connection_string"
    r"|(hf|hub|wandb|github|auth|access|session|api|sas|bearer)_?token)$",
    re.IGNORECASE,
)
_SECRET_SECTION = re.compile(r"\.(storage_options|credentials|secrets|api_keys|cookies)\.")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")

_URL_UP_TO_AT = re.compile(r"://[^\s@]*+@?")
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]+:[^\s@]+(?=@)")
_URL_USER = re.compile(r"://([^/\s?#\"'<>,]+)@")
# In these, what stands before the @ names a container, a repository or an account.
_PLAIN_USERS = ("abfs", "abfss", "az", "wasb", "wasbs", "hf", "docker", "oci", "oras", "ssh", "sftp")
_URL_SIGNATURE = re.compile(r"(?<=[?&])(?:[\w-]*(?:signature|credential|token)|sig)=[^&\s]+", re.IGNORECASE)

# Credentials that say what they are. Each pattern comes with a piece of text that it cannot match without.
_SELF_EVIDENT = [
    ("hf_", re.compile(r"\bhf_[A-Za-z0-9]{30,}")),
    ("gh", re.compile(r"\bgh[pousr]_[A-Za-z0-9]{30,}")),
    ("github_pat_", re.compile(r"\bgithub_pat_\w{30,}")),
    ("glpat-", re.compile(r"\bglpat-[\w-]{20,}")),
    ("sk-", re.compile(r"(?<![\w/-])sk-(?:proj-[\w-]{30,}|ant-[\w-]{30,}|[A-Za-z0-9]{30,})")),
    ("xox", re.compile(r"\bxox[abp]-[\w-]{20,}")),
    ("hooks.slack.com/", re.compile(r"(?<=hooks\.slack\.com/)(?:services|workflows|triggers)/[\w/-]+")),
    ("/api/webhooks/", re.compile(r"(?<=/api/webhooks/)\d+/[\w-]{20,}")),
    ("eyJ", re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]++\.[\w-]*+")),  # A JSON web token.
    ("Bearer ", re.compile(r"(?<=Bearer )(?=[A-Za-z._~+/=-]*+\d)[\w.~+/=-]{8,}")),
    ("PRIVATE KEY", re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)")),
]

_MAY_HOLD_SECRET = re.compile(r"[=:, \t]|hf_|gh._|_pat_|pat-|sk-|xox|hooks|eyJ")


class Redactor:
    """Replaces credentials by `HIDDEN`, and remembers them so as to hide them where they turn up without a name.

    Args:
        storage_options: An object store's options. Their credentials are known from the start, as are those in
            environment variables.
    """

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._known: list[str] = []
        # A password may be a word, such as "postgres". Hiding that in other settings would leave them uncompared.
        self._known_words: list[str] = []
        found = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        found += _secrets_in(storage_options or {})
        self._given = sorted({secret for secret in found if len(secret) >= _SHORTEST}, key=len, reverse=True)
        for name, value in os.environ.items():
            if is_credential(name, value):
                self._remember(value)

    def text(self, text: str) -> str:
        """Hide the credentials in a message.

        Args:
            text: Any text, such as an error's or a command line.
        """
        return self._within(text, self._known + self._known_words)

    def value(self, value: Any, name: str = "") -> Any:
        """Hide the credentials in a JSON value, which are thereby free to change. Doing so again changes nothing.

        Args:
            value: A config, nested or with dots in its keys, or any part of one. A list may be a command's words.
            name: The key that `value` stands under, if any.
        """
        known_before = len(self._known)
        hidden = self._walk(value, name)
        if len(self._known) > known_before:  # A copy may have come before the key that showed it to be a secret.
            hidden = self._walk(value, name)
        return hidden

    def _walk(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return self._dict(value, name)
        if isinstance(value, list):
            return self._list(value, name)
        if _is_secret(name, value):
            self._remember(str(value))
            return HIDDEN
        return self._within(value, self._known) if isinstance(value, str) else value

    def _dict(self, items: dict[Any, Any], name: str) -> dict[Any, Any]:
        hidden = {}
        repeats = 0
        for key, item in items.items():
            shown = self._within(key, self._known) if isinstance(key, str) else key  # A key may be a URL.
            if shown in hidden:
                repeats += 1
                shown = f"{shown} #{repeats + 1}"
            hidden[shown] = self._walk(item, f"{name}.{key}")
        return hidden

    def _list(self, items: list[Any], name: str) -> list[Any]:
        if len(items) == 2 and all(isinstance(item, str) for item in items) and is_secret_pair(*items):
            self._remember(items[1])
            return [self._walk(items[0], name), HIDDEN]
        hidden = []
        previous = None
        for item in items:
            hidden.append(self._list_item(item, previous, name))
            previous = item
        return hidden

    def _list_item(self, item: Any, previous: Any, name: str) -> Any:
        """The list may be a command's words, in which a credential follows its option."""
        follows_option = isinstance(previous, str) and _OPTION.fullmatch(previous)
        if follows_option and isinstance(item, str | int) and is_secret_argument(previous, str(item)):
            self._remember(str(item))
            return HIDDEN
        if isinstance(item, str) and item.startswith("-"):
            option, _, argument = item.partition("=")
            if _OPTION.fullmatch(option) and is_credential(option, argument) and not _is_secret(name, item):
                self._remember(argument)  # All of it, even if it has spaces.
                return f"{option}={HIDDEN}"
        return self._walk(item, name)

    def _within(self, text: str, known: list[str]) -> str:
        """Hide the `known` secrets, and what the text itself shows to be one."""
        text = _replaced(text, self._given)
        if not _MAY_HOLD_SECRET.search(text):
            return _replaced(text, known)
        if "://" in text and "@" in text:
            text = _URL_UP_TO_AT.sub(self._hide_password, text)
        if "=" in text:
            text = _URL_SIGNATURE.sub(self._hide_signature, text)
        # So much was done to all settings in format 1. Coming first, it makes stored and raw ones go on alike.
        text = _replaced(text, known)
        if "://" in text and "@" in text:
            text = _URL_USER.sub(self._hide_user, text)
        for sign, pattern in _SELF_EVIDENT:
            if sign in text:
                text = pattern.sub(HIDDEN, text)
        if "=" in text or ":" in text or "--" in text:
            text = self._hide_named(text)
        return text

    def _hide_named(self, text: str) -> str:
        pieces = []
        done = 0
        for start, end in named_credentials(text):
            self._remember(text[start:end])
            pieces += [text[done:start], HIDDEN]
            done = end
        return "".join([*pieces, text[done:]])

    def _hide_password(self, url: re.Match[str]) -> str:
        # Searching only text that ends in @ keeps the time linear.
        login = _URL_PASSWORD.search(url[0]) if url[0].endswith("@") else None
        if not login:
            return url[0]
        self._remember(login[0].partition(":")[2])
        return f"{url[0][: login.start()]}{HIDDEN}@"

    def _hide_signature(self, parameter: re.Match[str]) -> str:
        self._remember(parameter[0].partition("=")[2])
        return HIDDEN

    def _hide_user(self, user: re.Match[str]) -> str:
        if ":" not in user[1] and user.string.endswith(_PLAIN_USERS, 0, user.start()):
            return user[0]
        if looks_opaque(user[1]):
            self._remember(user[1])
        return f"://{HIDDEN}@"

    def _remember(self, secret: str) -> None:
        secret = without_scheme(secret)
        if len(secret) < _SHORTEST or HIDDEN in secret or secret.startswith(("/", "~/", "./")):
            return  # A path only says where a credential is kept.
        is_word = re.fullmatch(r"[A-Za-z_ -]{,15}|\d+", secret)
        known = self._known_words if is_word else self._known
        if len(known) < _MOST_REMEMBERED and secret not in known:
            known.append(secret)
            known.sort(key=len, reverse=True)  # One may contain another.


def is_secret_section(name: str) -> bool:
    """Whether a key lies in a part of the config in which every string is hidden, such as `storage_options`.

    Args:
        name: The key, with its dots.
    """
    return "s." in name and bool(_SECRET_SECTION.search(f".{name}"))


def _replaced(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _is_secret(name: str, value: Any) -> bool:
    """Whether all of a setting's value is hidden. None, a boolean and a fraction never are."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return False
    if isinstance(value, str) and is_secret_section(name):
        return True
    if not may_name_credential(name):
        return False
    if isinstance(value, int):
        return value.bit_length() < 1024 and is_credential(name, str(value))  # Python refuses to spell a huge one.
    return bool(_SECRET_NAME.search(name[-LONGEST_NAME:])) or is_credential(name, value)


def _secrets_in(options: Mapping[str, Any]) -> list[str]:
    secrets = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            secrets += _secrets_in(value)
        elif isinstance(value, str) and (name == "key" or _is_secret(name, value)):
            secrets.append(value)
    return secrets

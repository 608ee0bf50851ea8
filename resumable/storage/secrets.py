"""Keeps credentials out of what a run stores and shows.

Whatever format 1 has hidden stays hidden, and in the same way. Settings that were stored at any time can therefore be
passed through a `Redactor` and compared with the present ones.
"""

import os
import re
import string
from collections.abc import Callable, Mapping
from typing import Any

from resumable.storage.credential_names import ENDINGS, LONGEST_NAME, is_credential, looks_opaque, may_name_credential

HIDDEN = "(hidden)"

_SHORTEST = 8  # Hiding every "1" or "test" would hide settings.
_MOST_REMEMBERED = 100  # Each is looked for in every string, so a limit keeps the time linear.
_LONGEST_DOUBTFUL = 256  # So much of a value is enough to judge it by.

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
    ("Bearer ", re.compile(r"(?<=Bearer )(?=[A-Za-z._~+/=-]*+\d)[\w.~+/=-]{8,}")),
    ("PRIVATE KEY", re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)")),
]

_MAY_HOLD_SECRET = re.compile(r"[=:, \t]|hf_|gh._|_pat_|pat-|sk-|xox")

# The end of a name and what follows it in `name=value`, `"name": value`, `--name value` and `'--name', 'value'`.
_GAP = r"""(?P<gap>(?:\\?["'])?(?: ?=(?!=) ?|: *)|["'], *(?=["'])|[ \t]+)"""
_NAME_END = re.compile(f"(?:{'|'.join(ENDINGS)}){_GAP}")
# Searching in lower case is far quicker than ignoring case. Unlike str.lower(), this moves no letter.
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_NAME_BACKWARDS = re.compile(r"[\w.-]*")
_VALUE = re.compile(
    r"""
    (?:b?\\?(?P<quote>["'])(?P<quoted>(?:\\(?!(?P=quote)[,}]).|(?!(?P=quote))[^\\\n])*+))
    | (?P<bracketed>[\[(][^\])\n]*+[\])]?)
    | (?:(?i:Bearer|Basic|Token)\ )?+(?P<bare>(?:(?![,;&][\w.-]{1,80}=)[^\s"'])++)
    """,
    re.VERBOSE,
)
_ALSO_IN_PROSE = ("token", "secret", "secrets", "auth", "credential", "credentials", "cookie", "cookies")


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
        hidden = []
        option = ""
        for item in items:
            word = item if isinstance(item, str) else ""
            left, equals, right = word.partition("=") if word.startswith("-") else ("", "", "")
            if option and isinstance(item, str | int) and _is_argument_secret(option, str(item)):
                self._remember(str(item))
                hidden.append(HIDDEN)
            elif equals and _OPTION.fullmatch(left) and is_credential(left, right) and not _is_secret(name, item):
                self._remember(right)  # All of it, even if it has spaces.
                hidden.append(f"{left}={HIDDEN}")
            else:
                hidden.append(self._walk(item, name))
            option = word if left and _OPTION.fullmatch(word) else ""
        return hidden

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
            text = _hide_named(text, self._remember)
        return text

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
        secret = re.sub(r"^(Bearer|Basic|Token) ", "", secret)
        if len(secret) < _SHORTEST or HIDDEN in secret or secret.startswith(("/", "~/", "./")):
            return  # A path only says where a credential is kept.
        is_word = re.fullmatch(r"[A-Za-z_ -]{,15}|\d+", secret)
        known = self._known_words if is_word else self._known
        if len(known) < _MOST_REMEMBERED and secret not in known:
            known.append(secret)
            known.sort(key=len, reverse=True)  # One may contain another.


def _replaced(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


def _is_secret(name: str, value: Any) -> bool:
    """Whether all of a setting's value is hidden. None, a boolean and a fraction never are."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return False
    if isinstance(value, str) and "s." in name and _SECRET_SECTION.search(f".{name}"):
        return True
    if not may_name_credential(name):
        return False
    if isinstance(value, int):
        return value.bit_length() < 1024 and is_credential(name, str(value))  # Python refuses to spell a huge one.
    return bool(_SECRET_NAME.search(name[-LONGEST_NAME:])) or is_credential(name, value)


def _is_argument_secret(option: str, word: str) -> bool:
    """Whether the word after an option is a credential. After a flag, it is the next option or an argument."""
    if word.startswith("--") or re.fullmatch(r"-[A-Za-z]", word):
        return False
    if re.match(r"-+(use|no)[_-]", option) and not looks_opaque(word):
        return False
    return is_credential(option, word)


def _hide_named(text: str, remember: Callable[[str], None]) -> str:
    """Hide each value that follows the name of a credential."""
    pieces = []
    done = 0
    for found in _NAME_END.finditer(text.translate(_LOWER_CASE)):
        if found.start() < done:
            continue
        name_end = found.start("gap")
        before = text[max(done, name_end - LONGEST_NAME) : name_end]
        backwards = _NAME_BACKWARDS.match(before[::-1])
        assert backwards
        name = backwards[0][::-1]
        if found["gap"].isspace() and not name.startswith("--"):
            continue
        in_query = before.removesuffix(name).endswith(("?", "&"))
        start, end = _value_span(text, found.end(), found.end() + _LONGEST_DOUBTFUL)
        if start < end and _is_named_secret(name, found["gap"], text[start:end], in_query):
            start, end = _value_span(text, found.end(), len(text))
            remember(text[start:end])
            pieces += [text[done:start], HIDDEN]
            done = end
    return "".join([*pieces, text[done:]])


def _value_span(text: str, start: int, limit: int) -> tuple[int, int]:
    """Where the value that begins at `start` is, without its quotes or the punctuation after it."""
    value = _VALUE.match(text, start, limit)
    if not value:
        return start, start
    if value["bare"] is None:
        return value.span("bracketed" if value["quoted"] is None else "quoted")
    start = value.start("bare")
    if value["bare"].startswith(HIDDEN):
        return start, start + len(HIDDEN)
    return start, start + len(value["bare"].rstrip(",;)]}"))


def _is_named_secret(name: str, gap: str, value: str, in_query: bool) -> bool:
    if "=" not in gap and ":" not in gap:
        return name.startswith("--") and _is_argument_secret(name, value)
    if gap.startswith(":") and name.lower() in _ALSO_IN_PROSE:  # As in "Predict the next token: ...".
        return looks_opaque(value)
    if in_query and name == "key":  # Web services take their API key so, but it may also name a file.
        return looks_opaque(value) and not re.search(r"[./]", value)
    return is_credential(name, value)


def _secrets_in(options: Mapping[str, Any]) -> list[str]:
    secrets = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            secrets += _secrets_in(value)
        elif isinstance(value, str) and (name == "key" or _is_secret(name, value)):
            secrets.append(value)
    return secrets

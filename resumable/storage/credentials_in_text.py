"""Finds the credentials that follow their names in text, such as a command line, a URL or an object's repr."""

import re
import string
from collections.abc import Iterator

from resumable.storage.credential_names import LONGEST_NAME, STEMS, is_credential
from resumable.storage.credential_values import looks_meaningless, looks_opaque, without_scheme

HIDDEN = "(hidden)"

_LONGEST_DOUBTFUL = 256  # So much of a value is enough to judge it by.

# The end of a name and what follows it in `name=value`, `"name": value`, `--name value` and `'--name', 'value'`.
_GAP = r"""(?P<gap>(?:\\?["'])?(?: ?=(?!=) ?|: *)|["'], *(?=["'])|[ \t]+)"""
_NAME_END = re.compile(rf"(?:(?:{STEMS})[\w.-]{{0,30}}+|[?&]code){_GAP}")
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
_NAME = re.compile(r"[A-Za-z][\w-]*")
_HEADER = re.compile(r"authorization|cookie|api_?key|[a-z]+(-[a-z]+)+", re.IGNORECASE)


def named_credentials(text: str) -> Iterator[tuple[int, int]]:
    """Find each value that follows the name of a credential.

    Args:
        text: Any text.

    Yields:
        Where each value starts and ends, from left to right.
    """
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
            yield start, end
            done = end


def is_secret_argument(option: str, word: str) -> bool:
    """Whether the word after an option is a credential. After a flag, it is the next option or an argument.

    Args:
        option: With its dashes, such as "--token".
        word: The next word of the command.
    """
    if word.startswith("--") or re.fullmatch(r"-[A-Za-z]", word):
        return False
    if re.match(r"-+(use|no)[_-]", option) and not looks_opaque(word):
        return False
    return is_credential(option, word)


def is_secret_pair(first: str, second: str) -> bool:
    """Whether two strings are a header and its credential, and not two items such as ("token", "sentence").

    Args:
        first: What may be the name.
        second: What may be its value.
    """
    if not is_credential(first, second) or not _NAME.fullmatch(first):
        return False
    return bool(_HEADER.fullmatch(first)) or looks_meaningless(without_scheme(second))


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
        return is_secret_argument(name, value) if name.startswith("--") else is_secret_pair(name, value)
    if gap.startswith(":") and name.lower() in _ALSO_IN_PROSE:  # As in "Predict the next token: ...".
        return looks_opaque(value)
    if in_query and name == "key":  # Web services take their API key so, but it may also name a file.
        return looks_opaque(value) and not re.search(r"[./]", value)
    if in_query and name.lower() in ("code", "rlkey"):  # OAuth's and Azure's, and that of a Dropbox link.
        return looks_meaningless(value.replace("%", ""))
    return is_credential(name, value)

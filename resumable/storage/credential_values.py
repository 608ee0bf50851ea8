"""Judges by its look alone whether a value may be a credential. The three tests go from lenient to strict."""

import re

_SCHEME = re.compile(r"^(Bearer|Basic|Token) ")
_OPAQUE = re.compile(r"(?=\D*\d)[\w.+/=:~-]{12,}|[A-Za-z]{24,}", re.ASCII)
_SEPARATOR = re.compile(r"[-_./:=]")
# One part of a name that a person has made up, such as "resnet50", "16khz" or "wav2vec2".
_NAME_PART = re.compile(r"[A-Za-z]*+\d{0,4}+(?:[A-Z][a-z]{2,}+)*+[A-Za-z]{0,3}\d?")
_LONGEST_NAME_PART = 23

_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def without_scheme(value: str) -> str:
    """Remove the word that precedes the credential in an Authorization header, such as "Bearer".

    Args:
        value: The value as text.
    """
    return _SCHEME.sub("", value)


def looks_opaque(value: str) -> bool:
    """Whether a value is too long and mixed to be a word. Use it where the name says "credential" already.

    Args:
        value: The value as text.
    """
    return bool(_OPAQUE.fullmatch(value))


def looks_meaningless(value: str) -> bool:
    """Whether a value is opaque, and no number, path or name such as "resnet50_v2". Use it where the name is in doubt.

    Args:
        value: The value as text.
    """
    if not looks_opaque(value) or value.isdecimal() or value.startswith(("/", "~/", "./")):
        return False
    parts = _SEPARATOR.split(value)
    return not all(len(part) <= _LONGEST_NAME_PART and _NAME_PART.fullmatch(part) for part in parts)


def contains_random_text(value: str) -> bool:
    """Whether some of a value was evidently drawn at random. Use it where the name says nothing.

    Args:
        value: The value as text.
    """
    for run in _LONG_RUN.findall(value):
        # Words have several letters each, while random text keeps switching between cases and digits.
        if len(run) < 3 * len(_SYLLABLE.findall(run)):
            return True
        if len(run) >= 32 and not run.isalpha():
            return True
    return bool(_UUID.search(value))

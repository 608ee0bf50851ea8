"""Tells a credential from an ordinary setting, by its name and, where that leaves doubt, by its look.

Both mistakes cost something. A missed credential is stored, and a hidden setting is no longer compared at a resume.
"""

import functools
import re

from resumable.storage.credential_values import looks_meaningless, looks_opaque, without_scheme

# Every name of a credential contains one of these, in lower case. Text is searched for them first, which is quick.
STEMS = r"token|key|secret|pass|pw|pat(?![a-z])|credential|auth|cookie|connection[_-]?string|webhook|jwt"
LONGEST_NAME = 80

_STEM = re.compile(STEMS)
_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])")
_ALWAYS = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|authorization|connection_?string|webhook(_?url)?"
    r"|(secret|api|access|account|private)_?key(s|_?id)?|(^|_)(auth|cookies?))$"
)


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# The word before "token", "key" or "pass" says which kind it is.
_OF_A_SERVICE = _word_set(
    """
    access admin anthropic api app auth aws azure bearer bot ci clearml client cloud cohere comet csrf dagshub database
    databricks db deploy discord docker encryption face ftp gcp gcs gemini gh git github gitlab google hf hub
    huggingface jwt kaggle license login minio mlflow mysql neptune oauth openai personal postgres private proxy pypi
    redis refresh registry sas secret security service session signing slack smtp ssh subscription telegram tracking
    vault wandb
    """
)
_OF_THE_DATA = _word_set(
    """
    audio blank bos cache class cls column data dataset decoder delimiter end eod eos eot feature file group hash id
    image index input instance label mask max metric min next object output pad padding partition per placeholder
    primary prng prompt public random rng row s3 sample seed sep sort special split start stop target text unk video
    """
)
# Before "key", these may name a service or a column: session_key="SessionId", point_cloud_key="xyz".
_OF_EITHER = _word_set("app bot client cloud database db face proxy refresh registry service session tracking")
# After the name of a credential, these still mean the credential itself: auth_header, token.value.
_THE_THING_ITSELF = _word_set("header headers list str string value values")
# And these mean something about it: api_key_file, token_type.
_ABOUT_THE_THING = _word_set("checksum dir digest env ids name path revision type url var version") | _OF_THE_DATA
_LONGEST_QUALIFIER = 2  # Words.

_NO_VALUE = frozenset(["", "none", "null", "true", "false"])
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[A-Za-z_]+\d*\]")
_SMALL_NUMBER = re.compile(r"-?\d{1,5}|-?\d*\.\d+(e-?\d+)?")
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)[A-Za-z0-9]{20}")
_RUN_TOGETHER = re.compile(r"([a-z]*?)(key|token|secret|password)(\d*)")


def is_credential(name: str, value: str) -> bool:
    """Whether a value that is given under this name is a credential.

    Args:
        name: A config key with its dots, an option, an environment variable or a header, in any case.
        value: The value as text.
    """
    if not may_name_credential(name) or value.lower() in _NO_VALUE:
        return False
    name = name[-LONGEST_NAME:]
    words = _words(name)
    own_words = len(_words(name.rpartition(".")[2]))
    return _ends_as_credential(words, own_words, value) or _is_qualified_credential(words, own_words, value)


def names_credential(name: str) -> bool:
    """Whether the name alone shows a credential, whatever the value looks like.

    Args:
        name: As for `is_credential`.
    """
    return is_credential(name, "word")


def may_name_credential(name: str) -> bool:
    """A quick test that rules out nearly all names.

    Args:
        name: As for `is_credential`.
    """
    return bool(_STEM.search(name[-LONGEST_NAME:].lower()))


def _ends_as_credential(words: tuple[str, ...], own_words: int, value: str) -> bool:
    """Judge a name by its last words. The last `own_words` of them follow the name's last dot."""
    last = words[-1]
    before = words[-2] if len(words) > 1 else ""
    if _ALWAYS.search("_".join(words)):
        # A password may be short, but `secret: 0.5` is the weight of a loss.
        return "pass" in last or "key" in last or not _SMALL_NUMBER.fullmatch(value)
    if last == "pwd":
        return not value.startswith("/")  # The shell's PWD is a directory.
    if last == "key" and before in _OF_EITHER:
        return looks_meaningless(value) or bool(_RANDOM.search(value))
    if last in ("token", "key", "pass", "pat", "pw") and before in _OF_A_SERVICE:
        return not _SPECIAL_TOKEN.fullmatch(value)
    if last in ("tokens", "keys") and before in _OF_A_SERVICE:  # It may also be a count, or a list of columns.
        return looks_meaningless(value)
    if last in ("jwt", "pw"):
        return looks_meaningless(value)
    if before in _OF_THE_DATA:
        return False
    stands_alone = own_words == 1
    if last == "token" and stands_alone:
        return not (_SPECIAL_TOKEN.fullmatch(value) or _SMALL_NUMBER.fullmatch(value))
    if last.endswith("token"):
        return looks_opaque(value)
    return last == "key" and not stands_alone and bool(_RANDOM.search(value))


def _is_qualified_credential(words: tuple[str, ...], own_words: int, value: str) -> bool:
    """Judge a name in which more words follow that of a credential, such as api_key_2, TOKEN_HF or token.value."""
    for length in range(1, min(_LONGEST_QUALIFIER, len(words) - 1) + 1):
        head = words[:-length]
        qualifier = words[-length:]
        if not _ABOUT_THE_THING.isdisjoint(qualifier):
            return False
        own_words_of_head = max(own_words - length, 1)
        if not _ends_as_credential(head, own_words_of_head, "word"):
            continue
        if all(word.isdecimal() or word in _THE_THING_ITSELF or word in _OF_A_SERVICE for word in qualifier):
            if head[-1] in ("key", "password"):
                return True
            if qualifier == ("value",) and own_words == 1:  # A mapping that only wraps the credential.
                return _ends_as_credential(head, own_words_of_head, value)
        return looks_meaningless(without_scheme(value))
    return False


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """Of "wandb.apiKey2", these are "wandb", "api", "key" and "2"."""
    words: list[str] = []
    for word in _WORD.findall(name):
        words += _taken_apart(word.lower())
    return tuple(words) or ("",)


def _taken_apart(word: str) -> list[str]:
    """Split a word such as "wandbkey" or "token2", but not "monkey"."""
    parts = _RUN_TOGETHER.fullmatch(word)
    if parts and (not parts[1] or parts[1] in _OF_A_SERVICE):
        return [part for part in parts.groups() if part]
    return [word]

"""Tells a credential from an ordinary setting, by its name and, where that leaves doubt, by its look.

Both mistakes cost something. A missed credential is stored, and a hidden setting is no longer compared at a resume.
"""

import functools
import re

# How every name of a credential ends. Text is searched for these first, which is quick.
ENDINGS = tuple(
    """
    token key keys keyid key_id key-id secret secrets password passwords passwd passphrase pass pwd pat credential
    credentials auth authorization cookie cookies connection_string connection-string connectionstring webhook
    webhook_url webhook-url webhookurl
    """.split()  # noqa: SIM905 (a list would take a line for each word)
)
LONGEST_NAME = 80

_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])")
_ALWAYS = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|authorization|connection_?string|webhook(_?url)?"
    r"|(secret|api|access|account|private)_?key(s|_?id)?|(^|_)(auth|cookies?))$"
)
# The word before "token", "key" or "pass" says which kind it is.
_OF_A_SERVICE = frozenset(
    """
    access admin anthropic api app auth aws azure bearer bot ci clearml client cloud cohere comet csrf dagshub database
    databricks db deploy discord docker encryption face ftp gcp gcs gemini gh git github gitlab google hf hub
    huggingface jwt kaggle license login minio mlflow mysql neptune oauth openai personal postgres private proxy pypi
    redis refresh registry sas secret security service session signing slack smtp ssh subscription telegram tracking
    vault wandb
    """.split()  # noqa: SIM905
)
_OF_THE_DATA = frozenset(
    """
    audio blank bos cache class cls column data dataset decoder delimiter end eod eos eot feature file group hash id
    image index input instance label mask max metric min next object output pad padding partition per placeholder
    primary prng prompt public random rng row s3 sample seed sep sort special split start stop target text unk video
    """.split()  # noqa: SIM905
)
_NO_VALUE = frozenset(["", "none", "null", "true", "false"])
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[A-Za-z_]+\d*\]")
_SMALL_NUMBER = re.compile(r"-?\d{1,5}|-?\d*\.\d+(e-?\d+)?")
_OPAQUE = re.compile(r"(?=\D*\d)[\w.+/=:~-]{12,}|[A-Za-z]{24,}", re.ASCII)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)[A-Za-z0-9]{20}")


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
    last = words[-1]
    before = words[-2] if len(words) > 1 else ""
    if _ALWAYS.search("_".join(words)):
        # A password may be short, but `secret: 0.5` is the weight of a loss.
        return "pass" in last or "key" in last or not _SMALL_NUMBER.fullmatch(value)
    if last == "pwd":
        return not value.startswith("/")  # The shell's PWD is a directory.
    if last in ("token", "key", "pass", "pat") and before in _OF_A_SERVICE:
        return not _SPECIAL_TOKEN.fullmatch(value)
    if before in _OF_THE_DATA:
        return False
    stands_alone = len(_words(name.rpartition(".")[2])) == 1
    if last == "token" and stands_alone:
        return not (_SPECIAL_TOKEN.fullmatch(value) or _SMALL_NUMBER.fullmatch(value))
    if last.endswith("token"):
        return looks_opaque(value)
    return last == "key" and not stands_alone and bool(_RANDOM.search(value))


def may_name_credential(name: str) -> bool:
    """A quick test that rules out nearly all names.

    Args:
        name: As for `is_credential`.
    """
    return name[-LONGEST_NAME:].lower().endswith(ENDINGS)


def looks_opaque(value: str) -> bool:
    """Whether a value looks like a generated token, and not like a word.

    Args:
        value: The value as text.
    """
    return bool(_OPAQUE.fullmatch(value))


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> list[str]:
    """Of "wandb.apiKey", these are "wandb", "api" and "key"."""
    return [word.lower() for word in _WORD.findall(name)] or [""]

"""A study's credentials: kept out of its folder, and handed to its cells through the environment.

The launcher stores `hidden(study)`, and starts each cell with `environment(study)`. The cell's runner reads the stored
study, and gets the real command back from `revealed`.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from resumable.errors import ResumableError
from resumable.storage.secrets import HIDDEN, Redactor
from resumable.tools.study.design import Values, Variants, fill, name_from_values
from resumable.tools.study.folder import Study, folder_name

# Slurm keeps a job's environment, where only its daemons can read it, and gives it back after a requeue.
VARIABLE = "RESUMABLE_STUDY_SECRETS"


def hidden(study: Study, keep_folders: bool = False) -> Study:
    """The study as it may be stored and shown. Variants whose names become the same get a number, as in "a #2".

    Args:
        study: The study as the user has typed it, or as it was stored.
        keep_folders: Whether its variants may have folders already, which then stay theirs under a hidden name.
    """
    redactor = redactor_for(study)
    variants: Variants = {}
    folders = {}
    for name, values in study.variants.items():
        shown_values = {key: _hidden_value(study, values, key, redactor) for key in values}
        shown_name = _hidden_name(name, values, shown_values, redactor)
        if shown_name in variants:
            shown_name = f"{shown_name} #{len(variants) + 1}"
        variants[shown_name] = shown_values
        if keep_folders and study.folder_of(name) != folder_name(shown_name):
            folders[shown_name] = study.folder_of(name)
    command = redactor.value(study.command)
    fork = redactor.value(study.fork)
    return replace(study, command=command, variants=variants, fork=fork, folders=folders)


def redactor_for(study: Study) -> Redactor:
    """A redactor that knows the credentials in each variant's command.

    Args:
        study: The study with its credentials.
    """
    redactor = Redactor(None)
    for values in study.variants.values():
        redactor.value([values, _filled_words(study, values)])  # It remembers what it hides.
    return redactor


def require_distinct(typed: Study, earlier: Study | None) -> None:
    """Refuse variants that nothing but a credential tells apart, as a later launch could mix them up.

    Args:
        typed: The study as the user has typed it.
        earlier: What the folder holds, if anything. Its folders may tell such variants apart.
    """
    shown = hidden(typed, keep_folders=True)
    if earlier and shown.folders.items() <= earlier.folders.items():
        return
    names = zip(shown.variants, typed.variants, strict=True)
    for number, (shown_name, typed_name) in enumerate(names, start=1):
        was_numbered = shown_name != typed_name and shown_name.endswith(f" #{number}")
        shared_name = shown_name.rpartition(" #")[0]
        if was_numbered and shared_name in shown.variants:
            raise ResumableError(
                f"Several variants would be stored as {shared_name!r}, as they differ only in a credential. "
                "Name them in a file for --variants, as in `first: {token: ...}`.",
                kind="variants_differ_in_secret",
            )


def environment(typed: Study) -> dict[str, str]:
    """The variable from which `revealed` puts a study's credentials back. A study without credentials needs none.

    Args:
        typed: The study as the user has typed it.
    """
    stored = hidden(typed)
    if not _has_hidden_parts(stored):
        return {}
    variants: Variants = {}
    for stored_name, typed_values in zip(stored.variants, typed.variants.values(), strict=True):
        if typed_values != stored.variants[stored_name]:
            variants[stored_name] = typed_values
    return {VARIABLE: json.dumps({"command": typed.command, "fork": typed.fork, "variants": variants})}


def revealed(stored: Study, variant: str) -> Study:
    """The study with the credentials that its launcher has handed over. They leave this process's environment.

    Args:
        stored: The study as it was read from its folder.
        variant: The variant that is about to be run.

    Raises:
        ResumableError: The variant needs a credential, and the environment holds none.
    """
    if VARIABLE in os.environ:
        typed: Mapping[str, Any] = json.loads(os.environ.pop(VARIABLE))
        variants = stored.variants | typed["variants"]
        return replace(stored, command=typed["command"], fork=typed["fork"], variants=variants)
    if variant in stored.variants:
        this_variant_alone = replace(stored, variants={variant: stored.variants[variant]})
        if not _has_hidden_parts(this_variant_alone):
            return stored
    raise ResumableError(
        f"The cell's credentials have not reached it in {VARIABLE}, and the study's folder does not hold them. "
        "Repeat the `resumable ablate`.",
        kind="missing_credentials",
    )


def _has_hidden_parts(study: Study) -> bool:
    return HIDDEN in json.dumps([study.command, study.fork, list(study.variants.values())])


def _filled_words(study: Study, values: Values) -> list[str]:
    """A variant's command, and the path that it forks from."""
    filling = values | {"out": "out", "seed": "1"}
    return [fill(word, filling) for word in [*study.command, "--fork", study.fork or ""]]


def _hidden_value(study: Study, values: Values, key: str, redactor: Redactor) -> str:
    if _is_credential_by_place(study, values, key, redactor):
        return HIDDEN
    return redactor.value(values[key], key)


def _is_credential_by_place(study: Study, values: Values, key: str, redactor: Redactor) -> bool:
    """A value may be a credential by its place alone, as in `--token {x}`. It then vanishes from the command."""
    value = values[key]
    if not value:
        return False
    words = _filled_words(study, values)
    if _occurrences(value, redactor.value(words)) >= _occurrences(value, words):
        return False
    # A short value may also occur by chance within a credential. Then the hidden command still depends on it.
    with_other_value = _filled_words(study, values | {key: f"{value}0"})
    return Redactor(None).value(with_other_value) == Redactor(None).value(words)


def _occurrences(text: str, words: list[str]) -> int:
    return "\0".join(words).count(text)  # No word holds a NUL, so no match spans two words.


def _hidden_name(name: str, values: Values, shown_values: Values, redactor: Redactor) -> str:
    if name == name_from_values(values):  # As --vary names a variant.
        return name_from_values(shown_values)
    return redactor.value(name)

"""A study's credentials: kept out of its folder, and handed to its cells through the environment."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from resumable.errors import ResumableError
from resumable.storage.secrets import HIDDEN, Redactor
from resumable.tools.study.design import Values, Variants, fill
from resumable.tools.study.folder import Study, folder_name

# Slurm keeps a job's environment, where only its daemons can read it, and gives it back after a requeue.
VARIABLE = "RESUMABLE_STUDY_SECRETS"


def hidden(study: Study, keep_folders: bool = False) -> Study:
    """The study as it may be stored and shown.

    Args:
        study: As the user has typed it, or as it was stored.
        keep_folders: Whether its variants may have folders already, which then stay theirs under a hidden name.
    """
    redactor = redactor_for(study)
    variants: Variants = {}
    folders = {}
    for name, values in study.variants.items():
        shown_values = {key: _hidden_value(study, values, key, redactor) for key in values}
        shown = _hidden_name(name, values, shown_values, redactor)
        if shown in variants:
            shown = f"{shown} #{len(variants) + 1}"
        variants[shown] = shown_values
        if keep_folders and study.folder_of(name) != folder_name(shown):
            folders[shown] = study.folder_of(name)
    command = redactor.value(study.command)
    return replace(study, command=command, variants=variants, fork=redactor.value(study.fork), folders=folders)


def redactor_for(study: Study) -> Redactor:
    """A redactor that knows the credentials in each variant's command.

    Args:
        study: With its credentials.
    """
    redactor = Redactor(None)
    for values in study.variants.values():
        redactor.value([values, _words(study, values)])
    return redactor


def require_distinct(typed: Study, earlier: Study | None) -> None:
    """Refuse variants that nothing but a credential tells apart, as a later launch could mix them up.

    Args:
        typed: As the user has typed it.
        earlier: What the folder holds, if anything. Its folders may tell such variants apart.
    """
    shown = hidden(typed, keep_folders=True)
    if earlier and shown.folders.items() <= earlier.folders.items():
        return
    for number, (name, typed_name) in enumerate(zip(shown.variants, typed.variants, strict=True), 1):
        if name != typed_name and name.endswith(f" #{number}") and name.rpartition(" #")[0] in shown.variants:
            raise ResumableError(
                f"Several variants would be stored as {name.rpartition(' #')[0]!r}, as they differ only in a "
                "credential. Name them in a file for --variants, as in `first: {token: ...}`.",
                kind="variants_differ_in_secret",
            )


def environment(typed: Study) -> dict[str, str]:
    """The variable from which `revealed` puts a study's credentials back. There is none if it has none.

    Args:
        typed: As the user has typed it.
    """
    stored = hidden(typed)
    if not _lacks_secrets(stored):
        return {}
    pairs = zip(stored.variants.items(), typed.variants.values(), strict=True)
    variants = {name: values for (name, shown), values in pairs if values != shown}
    return {VARIABLE: json.dumps({"command": typed.command, "fork": typed.fork, "variants": variants})}


def revealed(stored: Study, variant: str) -> Study:
    """The study with the credentials that its launcher has handed over. They leave this process's environment.

    Args:
        stored: As it was read from its folder.
        variant: The one that is about to be run.
    """
    if VARIABLE in os.environ:
        typed: Mapping[str, Any] = json.loads(os.environ.pop(VARIABLE))
        variants = stored.variants | typed["variants"]
        return replace(stored, command=typed["command"], fork=typed["fork"], variants=variants)
    if variant not in stored.variants or _lacks_secrets(replace(stored, variants={variant: stored.variants[variant]})):
        raise ResumableError(
            f"Its credentials have not reached it in {VARIABLE}. Repeat the `resumable ablate`.",
            kind="missing_credentials",
        )
    return stored


def _lacks_secrets(study: Study) -> bool:
    return HIDDEN in json.dumps([study.command, study.fork, list(study.variants.values())])


def _words(study: Study, values: Values) -> list[str]:
    """A variant's command, and the path that it forks from."""
    filling = values | {"out": "out", "seed": "1"}
    return [fill(word, filling) for word in [*study.command, "--fork", study.fork or ""]]


def _hidden_value(study: Study, values: Values, key: str, redactor: Redactor) -> str:
    """A value may be a credential by its place alone, as in `--token {x}`. It then vanishes from the command."""
    value = values[key]
    words = _words(study, values)
    if value and "\0".join(redactor.value(words)).count(value) < "\0".join(words).count(value):
        # A short value may also occur by chance within a credential. Then the command still depends on it.
        other = _words(study, values | {key: f"{value}0"})
        if Redactor(None).value(other) == Redactor(None).value(words):
            return HIDDEN
    return redactor.value(value, key)


def _hidden_name(name: str, values: Values, shown: Values, redactor: Redactor) -> str:
    """--vary names a variant by its values."""
    if name == " ".join(f"{key}={value}" for key, value in values.items()):
        return " ".join(f"{key}={value}" for key, value in shown.items())
    return redactor.value(name)

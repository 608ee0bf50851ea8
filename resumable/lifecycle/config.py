"""A script's config as settings: what each key holds, and which keys are free to change at a resume."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resumable.errors import ResumableError
from resumable.lifecycle.config_objects import ObjectContents
from resumable.lifecycle.settings import seconds
from resumable.storage.plain_values import Settings, flatten, plain_value
from resumable.storage.secrets import HIDDEN, Redactor

# The names of keys that say how the script was launched, or that by the promise change nothing.
_LAUNCHER_KEYS = {"may_change", "local_rank"}
_OPTION_KEYS = {
    *("resume", "engine", "workers", "num_workers", "save_every", "log_every"),
    *("time_limit", "timeout", "max_bad_samples"),
}

# Every run has this timeout unless it is given another, so it is no sign that a number was passed on.
_DEFAULT_TIMEOUT = "30min"
_SECONDS_IN_A_UNIT = (1, 60, 3600, 86400)


class Config:
    """The `config=` of a run.

    Args:
        config: A dict, namespace or dataclass, or None.
        run: The run's folder, which is free to move.
        redactor: Hides the secrets.

    Attributes:
        settings: What is stored and compared, by keys such as "config.model.width". It holds no secret.
    """

    def __init__(self, config: Any, run: Path, redactor: Redactor) -> None:
        values = plain_value({} if config is None else config)
        if not isinstance(values, dict):
            raise ResumableError(
                f"config must be a dict, a namespace or a dataclass, but got a {type(config).__name__}. "
                "Write Run(..., config=vars(args)), or put the value in a dict.",
                kind="bad_config",
            )
        self.settings = flatten("config", redactor.value(values))
        contents = ObjectContents("config", config)
        self.settings |= contents.settings(redactor)
        # The settings have only hashes of the strings in objects, which cannot show that one is the run's folder.
        self._unhashed = contents.values
        self._here = os.path.realpath(str(run))

    def free_keys(self, options: Mapping[str, list[Any]] | None = None) -> set[str]:
        """The keys that may differ at a resume.

        A nested key such as `env.timeout` may mean anything, so it is free only if the run gets its value as the
        option of that name.

        Args:
            options: By an option's name, the values that the run was given for it. None if they are not known yet.
        """
        return {key for key in self.settings if self._is_free(key, options)}

    def _is_free(self, key: str, options: Mapping[str, list[Any]] | None) -> bool:
        owner, _, name = key.rpartition(".")
        if name in _LAUNCHER_KEYS or self.settings[key] == HIDDEN:
            return True
        if key == "config.config":  # The file that the other keys came from.
            return True
        value = self._unhashed.get(key, self.settings[key])
        if name in _OPTION_KEYS:
            if owner == "config" or options is None:
                return True
            if any(_was_passed_as(name, value, given) for given in options[name]):
                return True
        return isinstance(value, str) and "\0" not in value and os.path.realpath(value) == self._here


def inside_objects(key: str, value: Any) -> Settings:
    """Settings for what the objects and functions in a value hold, of which `plain_value` shows only the names.

    The strength of `config["noise"]` becomes `config.noise().strength`. Strings are given as short hashes.

    Args:
        key: Begins every key, unless it is empty.
        value: A config, or any part of one.
    """
    return ObjectContents(key, value).settings(Redactor(None))


def _was_passed_as(option: str, value: Any, given: Any) -> bool:
    """Whether the run got a config's value for an option: as it is, or with a unit, such as 3600 as "3600s"."""
    if value == given:
        return True
    if type(value) not in (int, float) or not isinstance(given, str):
        return False
    if option == "timeout" and given == _DEFAULT_TIMEOUT:
        return False
    try:
        duration = seconds(option, given)
    except ResumableError:  # It is no time, such as an engine's name.
        return False
    return any(math.isclose(value * unit, duration) for unit in _SECONDS_IN_A_UNIT)

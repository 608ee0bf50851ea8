"""Names for the variants and seeds of runs that no study has made, taken from their settings."""

import json
import re
from collections import Counter
from typing import Any

from resumable.storage.plain_values import Settings

_SEED_KEY = re.compile(r"(^|[._])seed$|(^|\.)seeds(\.|$)")
_LONGEST_VALUE = 40


def variant_names(recipes: list[Settings]) -> list[str]:
    """A different name for each variant, made of the settings in which the variants differ, such as "lr=0.01".

    Args:
        recipes: Each variant's settings, without its seeds.
    """
    all_keys: Settings = {}
    for recipe in recipes:
        all_keys |= recipe
    differing = [key for key in all_keys if _differs(key, recipes)]

    # Try the config's keys alone first, as other settings, such as optimizer.lr, mostly repeat them.
    config_keys = [key for key in differing if key.startswith("config.")]
    names = [_name(recipe, config_keys) for recipe in recipes]
    if len(set(names)) < len(names):
        names = [_name(recipe, differing) for recipe in recipes]

    # Long values are cut short, so names may still be the same.
    counts = Counter(names)
    return [f"{name} (#{number})" if counts[name] > 1 else name for number, name in enumerate(names, start=1)]


def seed_label(settings: Settings) -> str:
    """The run's seed, followed by any other seed that differs from it, such as "1 order=2".

    Args:
        settings: The run's settings.
    """
    others = set()
    for key, value in settings.items():
        if is_seed(key) and value not in (None, settings["seed"]):
            name = key.removeprefix("config.").removeprefix("seeds.")
            others.add(f"{name}={setting_text(value)}")
    return " ".join([str(settings["seed"]), *sorted(others)])


def is_seed(key: str) -> bool:
    """Whether a setting is a seed.

    Args:
        key: The setting's name, such as "seeds.order" or "config.data_seed".
    """
    return bool(_SEED_KEY.search(key))


def setting_text(value: Any) -> str:
    """A setting's value as a user would type it.

    Args:
        value: Any value that JSON can hold.
    """
    return value if isinstance(value, str) else json.dumps(value)


def _differs(key: str, recipes: list[Settings]) -> bool:
    return any(recipe.get(key) != recipes[0].get(key) for recipe in recipes)


def _name(recipe: Settings, keys: list[str]) -> str:
    parts = []
    for key in keys:
        value = setting_text(recipe.get(key))[:_LONGEST_VALUE]
        parts.append(f"{key.removeprefix('config.')}={value}")
    return " ".join(parts) or "all runs"

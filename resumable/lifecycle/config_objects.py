"""Turns what the objects and functions in a config hold into settings, without storing any of their strings.

A config's own values are stored as the user has written them. But nobody expects an object's attributes to be
published, and any of its strings may be a credential. So a string is stored as a short hash, which is enough to notice
a change. If it may be a credential, not even that is stored, so that it is free to be rotated.
"""

import contextlib
import enum
import hashlib
import math
import os
import re
import time
from collections.abc import Mapping
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from resumable.lifecycle.object_attributes import (
    MOST_ITEMS,
    Description,
    attributes,
    kind_of,
    long_hash,
    masked_attributes,
    members,
)
from resumable.lifecycle.settings import INSIDE
from resumable.storage.credential_names import names_credential
from resumable.storage.credential_values import contains_random_text, looks_opaque
from resumable.storage.plain_values import Settings, plain_value
from resumable.storage.secrets import HIDDEN, Redactor, is_secret_section

_SIMPLE = (type(None), bool, int, float, str, enum.Enum, os.PathLike, np.generic, torch.dtype)
# An object in a config may hold a whole data set, so it is only followed this far.
_DEEPEST = 8
_MOST_SETTINGS = 1000
_MOST_KEYS_SHOWN = 8
_SMALLEST_ADDRESS = 1 << 40

# Text that is new at every start: a date with the time of day, or a name from the tempfile module.
_PASSING_TEXT = re.compile(r"(?<!\d)20\d\d-?[01]\d-?[0-3]\d[T _-][0-2]\d[:_-]?[0-5]\d|/tmp[a-z0-9_]{8}(?![a-z0-9_])")
_MONTH = 30 * 86400  # A deadline may lie so far ahead.
# time.monotonic() and time.perf_counter() count from the machine's boot. A script may read them before its imports.
_EARLIEST_UPTIME = max(time.monotonic() - 300, 10)


class ObjectContents:
    """What the objects and functions in a config hold. Looking into them never raises.

    Args:
        key: Begins every key, unless it is empty.
        config: A config, or any part of one.

    Attributes:
        values: The numbers and strings that were found, by keys such as "config.noise().strength". Never store them.
    """

    def __init__(self, key: str, config: Any) -> None:
        self.values: Settings = {}
        self._descriptions: Settings = {}  # Of containers, arrays and code, in our own words.
        self._settings_left = 0
        self._find_objects(key, config)

    def settings(self, redactor: Redactor) -> Settings:
        """The contents in a form that is safe to store.

        Args:
            redactor: Hides the credentials in a string before it is hashed, so that these are free to change.
        """
        settings = redactor.value(self._descriptions)
        for key, value in redactor.value(self.values).items():
            settings[key] = _without_text(key, value)
        return settings

    def _find_objects(self, key: str, value: Any) -> None:
        """Go through the config's own dicts, whose keys and plain values are settings already."""
        with contextlib.suppress(Exception):  # As in `_look_inside`.
            if isinstance(value, _SIMPLE) or _holds_credentials(key):
                return
            items = members(value)
            if items is None:
                self._settings_left = _MOST_SETTINGS
                self._look_inside(key + INSIDE, value, depth=0, is_recorded=True, is_masked=False)
                return
            for name, item in items.items():
                self._find_objects(f"{key}.{name}" if key else str(name), item)

    def _look_inside(self, key: str, value: Any, depth: int, is_recorded: bool, is_masked: bool) -> None:
        """Record a value, and then all that it holds.

        Args:
            key: The value's key.
            value: Anything.
            depth: How many objects and containers it lies in.
            is_recorded: Whether `plain_value` has recorded it already, as far as it can.
            is_masked: Whether its owner keeps it out of its repr, as it would a credential.
        """
        if not is_recorded:
            if self._settings_left == 0:
                return
            self._settings_left -= 1
        # Properties, proxies and lazy containers run code of their own. What cannot be read is not compared.
        with contextlib.suppress(Exception):
            if _is_leaf(value):
                if not is_recorded:
                    self._record_leaf(key, value, is_masked)
            elif depth <= _DEEPEST and not isinstance(value, ModuleType) and not _holds_credentials(key):
                self._look_inside_holder(key, value, depth, is_recorded, is_masked)

    def _look_inside_holder(self, key: str, holder: Any, depth: int, is_recorded: bool, is_masked: bool) -> None:
        items: Mapping[Any, Any] | None
        if isinstance(holder, list | tuple):
            items = dict(enumerate(holder[:MOST_ITEMS]))
            description = f"{kind_of(holder)} of {len(holder)}"
        elif (items := members(holder)) is not None:
            description = _describe_mapping(holder, items)
        else:
            description = kind_of(holder)
        if not is_recorded:
            self._descriptions[key] = description
        if items is None:
            items = attributes(holder)
            is_recorded = False
        masked = masked_attributes(holder, items)
        for name, item in islice(items.items(), MOST_ITEMS):
            if _is_lasting_key(name):
                self._look_inside(f"{key}.{name}", item, depth + 1, is_recorded, is_masked or name in masked)

    def _record_leaf(self, key: str, value: Any, is_masked: bool) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self._descriptions[key] = _describe_array(value)
            return
        if isinstance(value, Description):
            self._descriptions[key] = value.text
            return
        plain = plain_value(value)
        if isinstance(value, enum.Enum | torch.dtype):
            self._descriptions[key] = plain
        elif isinstance(plain, list) and len(plain) > MOST_ITEMS:
            self._descriptions[key] = long_hash(plain)
        elif isinstance(plain, list):
            self.values[key] = [_masked(item) if is_masked else item for item in plain if not _is_passing(item)]
        elif not _is_passing(plain) and not (key.endswith("pid") and plain == os.getpid()):
            self.values[key] = _masked(plain) if is_masked else plain


def _is_leaf(value: Any) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, _SIMPLE) for item in value)
    return isinstance(value, (*_SIMPLE, Description, torch.Tensor, np.ndarray))


def _holds_credentials(key: str) -> bool:
    key = key.replace(INSIDE, "")
    return names_credential(key) or is_secret_section(f"{key}.")


def _is_lasting_key(key: Any) -> bool:
    """Whether a mapping's key is the same at every start, unlike an object, its id() or a credential."""
    if isinstance(key, tuple):
        return all(_is_lasting_key(part) for part in key)
    if isinstance(key, str):
        return not contains_random_text(key) and not _is_passing(key)
    if isinstance(key, int) and key >= _SMALLEST_ADDRESS:
        return False
    return isinstance(key, (*_SIMPLE, type)) and not _is_passing(key)


def _describe_mapping(holder: Any, items: Mapping[Any, Any]) -> str:
    """Name the keys here, as a resume ignores the settings inside an object that only one of two starts has."""
    description = f"{kind_of(holder)} of {len(items)}"
    if len(items) > _MOST_SETTINGS:  # It is data, and going through it may take long.
        return description
    keys = sorted(str(key) for key in items if _is_lasting_key(key))
    if len(keys) > _MOST_KEYS_SHOWN:
        return f"{description} whose names hash to {long_hash(keys)}"
    return f"{description} ({' | '.join(keys)})"


def _describe_array(array: Any) -> str:
    """Its shape, and a checksum with few digits, as another processor may round it otherwise."""
    shape = list(array.shape)
    if isinstance(array, torch.nn.Parameter) or getattr(array, "requires_grad", False):
        return f"{shape} of weights"  # They start at random, and a resume loads them.
    try:
        numbers = torch.as_tensor(array).detach().flatten()
        sample = numbers[:: max(1, len(numbers) // 1024)].cpu()
        if sample.is_complex():
            sample = torch.cat([sample.real, sample.imag])
        sample = sample.double()
        # Negative numbers count for less, which shows a sign. If they cancelled others, only rounding might be left.
        sizes = torch.where(sample < 0, -0.618 * sample, sample)
        checksum = (sizes * torch.linspace(1, 2, len(sample), dtype=torch.float64, device="cpu")).sum().item()
    except (TypeError, ValueError, RuntimeError):
        checksum = math.nan
    return f"{shape} with checksum {checksum:.4g}"


def _is_passing(value: Any) -> bool:
    """Whether a value is evidently new at every start, such as a reading of the clock, and so no setting."""
    if isinstance(value, str):
        return bool(_PASSING_TEXT.search(value))
    if type(value) not in (int, float) or not 10 <= value < 1e20:
        return False
    # A round number is a setting, even if the clock happens to be near it: 1_800_000_000 tokens, or 600.0 seconds.
    if value % 10_000 == 0:
        return False
    if any(abs(value / ticks_per_second - time.time()) < _MONTH for ticks_per_second in (1, 1e3, 1e6, 1e9)):
        return True
    if isinstance(value, int):
        return _EARLIEST_UPTIME <= value / 1e9 <= time.monotonic()
    return value != round(value, 4) and _EARLIEST_UPTIME <= value <= time.monotonic()


def _masked(value: Any) -> Any:
    return HIDDEN if isinstance(value, str) else value


def _without_text(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_text(key, item) for item in value]
    if not isinstance(value, str) or value == HIDDEN:
        return value
    if _may_be_credential(key, value):
        return HIDDEN
    # Two bytes miss one change in 65,536, and fit far too many strings to give a password away.
    digest = hashlib.blake2b(ascii((key, value)).encode(), digest_size=2).hexdigest()
    return f"<text {digest}>"


def _may_be_credential(key: str, text: str) -> bool:
    name = key.rpartition(".")[2].lower()
    if name.endswith(("revision", "commit")):
        return False
    return contains_random_text(text) or (name.strip("_") == "key" and looks_opaque(text))

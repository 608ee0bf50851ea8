"""Where each model came from: its initial weights, its frozen base, and how Hugging Face would store it."""

import functools
from collections.abc import Set
from typing import Any

from resumable.errors import ResumableError
from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.pretrained import base_of, changed_base
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import Frozen
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, State, StateProvider
from resumable.training import init_check
from resumable.training.hugging_face.layout import Layout, layout_of
from resumable.training.hugging_face.tokenizer import TOKENIZERS, Files, stored_files, tokenizer_files
from resumable.training.loss_rules import FIRST_RULES, LossRules
from resumable.training.model_setup import Built, Model, Weights


class Provenance(StateProvider):
    """What a run must know of its models' origins, to refuse a resume on others and to export them later.

    Args:
        models: The run's models. This is restored before them, as it says which weights they must not load.
        loss_rules: The run keeps the version that it began under.
    """

    def __init__(self, models: Models, loss_rules: LossRules) -> None:
        self._models = models
        self._world = models.world
        self._loss_rules = loss_rules
        self._bases: dict[str, dict[str, Any]] = {}
        self._inits: dict[str, Weights | None] = {}
        self._layouts: dict[str, Layout] = {}
        self._tokenizers: dict[str, Files] = {}  # On every rank, as any may have to save for rank 0.
        # Only rank 0, which describes and compares the run, knows these.
        self._init_records: dict[str, init_check.Record] = {}
        self._described_layouts: dict[str, dict[str, Any]] | None = None

    def add(self, name: str, setup: Model, built: Built, is_first_start: bool) -> None:
        """Take note of a model, before any engine has changed it. Every rank calls it.

        Args:
            name: The model's name.
            setup: What the user has said of it.
            built: The model, with the tensors that it is to get.
            is_first_start: Whether its initial weights are being read.
        """
        self._bases[name] = base_of(built.module, built.given, built.left_out)
        self._inits[name] = setup.weights
        if is_first_start and self._world.rank == 0:
            self._init_records[name] = {}
            if setup.weights and built.source:
                self._init_records[name] = init_check.record_of(setup.weights, built.source)
        if layout := layout_of(built.module, built.left_out):
            self._layouts[name] = layout
        if setup.tokenizer is None:
            return
        if not layout:
            raise ResumableError(
                f"tokenizer= is for exporting a model of transformers or peft, but {name} is a "
                f"{type(built.module).__name__}. Leave it out.",
                kind="bad_tokenizer",
            )
        self._tokenizers[name] = self._world.on_first(lambda: tokenizer_files(setup.tokenizer))

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Add each `init=` source to `saved` and `present`, and find the bases that differ from `checkpoint`'s."""
        if not checkpoint:
            return {}
        changes = {}
        for name, init in self._inits.items():
            before = checkpoint.manifest.info.get("inits", {}).get(name)
            now = init_check.present_record(init, before)
            if now is not None:
                self._init_records[name] = now
            if now is not None and before is not None:
                saved[f"{name}.init"] = init_check.as_setting(before)
                present[f"{name}.init"] = init_check.as_setting(now)
            if differing := self._changed_base(checkpoint, name):
                text = f"{name} stands on another base: {len(differing)} frozen weights differ, first {differing[0]}"
                changes[f"{name}.base"] = Change(text)
        return changes

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Take over what `checkpoint` knows, but keep a base that is among the `changed`."""
        info = checkpoint.manifest.info
        self._loss_rules.version = info.get("loss_rules", FIRST_RULES)
        for name in self._bases:
            if f"{name}.base" in changed:
                differing = self._world.on_first(functools.partial(self._changed_base, checkpoint, name))
                self._models.states[name].not_loaded = set(differing)
            else:  # At a resume, the weights that `init` gave at first are not the script's.
                self._bases[name] = info.get("bases", {}).get(name, {})
        for name, layout in self._layouts.items():
            if self._world.rank == 0 and (saved := info.get("hugging_face", {}).get(name)):
                layout.follow(saved)
            if name not in self._tokenizers:  # A script need not hand it over again.
                self._tokenizers[name] = stored_files(checkpoint, name)

    def capture(self) -> State:
        """The tokenizers' files, which are stored once like frozen weights."""
        tokenizers = {
            name: {path: Frozen(data) for path, data in files.items()}
            for name, files in self._tokenizers.items()
            if files and self._world.rank == 0
        }
        return State(entries={TOKENIZERS: tokenizers} if tokenizers else {})

    def describe(self) -> dict[str, Any]:
        """All but the tokenizers."""
        if self._described_layouts is None:
            self._described_layouts = {name: self._describe_layout(name) for name in self._bases}
        return {
            "bases": self._bases,
            "hugging_face": self._described_layouts,
            "inits": self._init_records,
            "loss_rules": self._loss_rules.version,
        }

    def _describe_layout(self, name: str) -> dict[str, Any]:
        if name not in self._layouts:
            return {}
        return self._layouts[name].describe() | {"has_tokenizer": bool(self._tokenizers.get(name))}

    def _changed_base(self, checkpoint: Bundle, name: str) -> list[str]:
        return changed_base(checkpoint.manifest.info.get("bases", {}).get(name, {}), self._bases[name])

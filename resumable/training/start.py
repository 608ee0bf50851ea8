"""One start of a run: check that it is the same run, then put everything back where it was."""

import functools
import uuid
from collections.abc import Mapping
from typing import Any, cast

from resumable.data import fingerprint
from resumable.data.indexed_source import Feed
from resumable.data.loader import Loader
from resumable.data.step_plan import StepPlan
from resumable.data.stream_source import StreamFeed, StreamPlan
from resumable.distributed.environment import differences
from resumable.distributed.process_group import agreed
from resumable.distributed.source_code import code, edited_files
from resumable.engines import Batching
from resumable.errors import ResumableError
from resumable.history.ledger import readable
from resumable.history.progress import Progress
from resumable.lifecycle.best_score import Standing, forget_scores
from resumable.lifecycle.find_checkpoint import Origin
from resumable.lifecycle.settings import INSIDE, Permission, data_settings
from resumable.lifecycle.state.pretrained import changed_base
from resumable.lifecycle.state.tracked import Tracked
from resumable.lifecycle.state.validation_data import ValidationData
from resumable.storage.bundle.writer import Part
from resumable.storage.plain_values import Settings, plain_value
from resumable.training.options import Options
from resumable.training.parts import Parts

_FILES_SHOWN = 10


class GoesBackAgain(Exception):
    """`resume=` names the bundle that it did last time, but under other settings, so this is no mere requeue."""


class Start:
    def __init__(
        self,
        parts: Parts,
        train: Loader,
        options: Options,
        settings: Settings,
        permission: Permission,
        environment: dict[str, Any],
        validation_sets: Mapping[str, Loader],
        seed_source: str | None,
        origin: Origin,
    ) -> None:
        self._origin, self._world, self._permission = origin, parts.world, permission
        self.number, self.past, self.goes_back = origin.start, origin.past, origin.goes_back
        self.resumed = origin.bundle is not None
        self.notes = origin.notes + parts.notes + parts.engine.notes

        before = self.past.get("settings", {})
        micro_batches = parts.engine.micro_batches(options["micro_batches"] or before.get("micro_batches"))
        stream = self._stream(train, micro_batches, parts, options) if train.is_stream else None
        shares = self._world.size if options["equal_shares"] else 1
        self.plan = StreamPlan(micro_batches) if stream else StepPlan(train.sampler, parts.seeds, micro_batches, shares)
        self.batching = Batching(micro_batches, train.settings().get("batch_size"), options["equal_shares"])
        self._epochs, self._max_steps = options["epochs"], options["max_steps"]
        for schedule in parts.schedules:
            schedule.learn_length(self.total_steps(Progress()), self._epochs)
        settings = settings | parts.settings() | self._loop_settings(train, options)
        self._check_ranks_agree(settings, options)
        for schedule in parts.schedules:
            schedule.check_mode(options["mode"])
        for tracked in parts.tracked.values():
            tracked.note_members()
        self._changes = self._world.on_first(lambda: self._compare(before, settings, parts)) if self.past else {}
        self._check_bases(parts)
        self.train = train
        self.validation_data = ValidationData(self.past.get("validation_data", {}), train)
        self._check_validation_sets(validation_sets)
        if self._changes and origin.request and not origin.goes_back:
            raise GoesBackAgain
        self.has_changes = bool(self._changes)
        self.notes += [f"As intended, {change}." for change in self._changes.values()]
        self.description: dict[str, Any] = {"settings": settings, "environment": environment}
        self.description["incidental"] = permission.incidental
        self.description["seed_source"] = seed_source
        self.description["retention"] = {"last": options["keep_last"], "best": options["keep_best"]}
        self.description |= {"request": origin.request, **parts.describe()}
        identity = None if self.goes_back else self.past.get("identity")
        self.description["identity"] = identity or uuid.uuid4().hex

        self.progress, self.kept = Progress(), self.past.get("kept", [])
        self.scores = readable(self.past.get("scores", {}))
        if bundle := origin.bundle:
            self.progress = self._world.together(lambda: parts.restore(bundle, set(self._changes)))
            parts.engine.spread_weights()
            self.notes += differences(self.past["environment"], environment)
            self._follow_changes()
        else:
            state = parts.state(self.progress)
            # State that cannot be stored fails now, not hours from now.
            self._world.together(lambda: Part(state).check_size())
        self._explain_plan()
        self.code = code() if self._world.rank == 0 else {}
        self.edits = _describe_edits(edited_files(origin.code, self.code))
        self.notes += self.edits
        self.files = origin.bundle.manifest.files if origin.bundle else {}
        place = self.progress.epoch, self.progress.cur_step
        self.feed = stream or Feed(train, cast(StepPlan, self.plan), self._world, parts.engine.needs_lockstep, *place)
        if stream:
            stream.start()

    @property
    def standing(self) -> Standing | None:
        """Of the bundle resumed from."""
        return tuple(self.kept[-1][2]) if self.kept and self.kept[-1][2] else None

    def total_steps(self, progress: Progress) -> int | None:
        """The step at which a run that has come this far reaches its limit, if that is known."""
        place = progress.step, progress.epoch, progress.cur_step
        by_epochs = self._epochs and self.plan.total_steps(self._epochs, *place)
        return min(filter(None, (by_epochs, self._max_steps)), default=None)

    def check_data(self) -> None:
        reordered = any(
            key.split(".")[0] in ("seed", "seeds", "train", "micro_batches", "ranks") for key in self._changes
        )
        if not (saved := self.past.get("next_batch")) or reordered or "data.samples" in self._changes:
            return

        def compare() -> bool:
            present = self.feed.fingerprint()
            if present is None or fingerprint.same(saved, present):
                return True
            # Something beside the data, such as the time that loading took, may be new in every batch.
            return fingerprint.same_core(saved, present) and not self.feed.is_repeatable()

        if not self._world.on_first(compare):
            change = (
                f"the first batch of step {self.progress.step + 1} is not what it was when the run was saved. The "
                "data, its order or its vocabulary has changed, the loop changes the data set, or it draws on a random "
                "generator of its own"
            )
            self._world.together(lambda: self._permission.require({"data": change}))
            self.notes.append(f"As intended, {change}.")
            self.has_changes = True

    def check_validation_set(self, name: str, loader: Loader) -> str | None:
        """Refuse a set that has been replaced, or describe the change if it is intended. Every rank calls it."""
        change = self._world.on_first(lambda: self.validation_data.change(name, loader))
        # A script that makes or splits its data inside the run gets other data from another seed.
        is_explained = self._changes.keys() & {"seed", "seeds.init", f"data.{name}.samples"}
        if change and not is_explained:
            self._world.together(lambda: self._permission.require({f"data.{name}": change}))
        return change

    def adopt_ending(self) -> bool:
        """Whether the run had finished at this very state. If so, take over its closing scores."""
        ending = self._origin.ending
        if (
            not ending
            or "progress" not in ending
            or ending["progress"]["step"] != self.progress.step
            or self._changes
            or self.goes_back
        ):
            return False
        vars(self.progress).update(ending["progress"])
        self.scores.update(readable(ending["scores"]))
        return True

    def _check_validation_sets(self, sets: Mapping[str, Loader]) -> None:
        for name, loader in sets.items():
            if change := self.check_validation_set(name, loader):
                self._changes[f"data.{name}"] = change

    def _loop_settings(self, train: Loader, options: Options) -> Settings:
        return {
            **data_settings(train.settings()),
            "micro_batches": self.plan.micro_batches,
            "ranks": self._world.size if options["equal_shares"] or train.is_stream else "any",
            "monitor": options["monitor"] or "valid/loss",
            "mode": options["mode"],
        }

    def _check_ranks_agree(self, settings: Settings, options: Options) -> None:
        """Ranks with other data or limits would part ways later, or train on without anyone noticing."""
        own = {key: value for key, value in settings.items() if not key.startswith("config.") and INSIDE not in key}
        own |= plain_value(options)
        first = self._world.on_first(lambda: own)
        differing = self._world.gather([(key, own.get(key)) for key in first | own if first.get(key) != own.get(key)])
        for rank, keys in enumerate(differing):
            for key, value in keys:
                raise agreed(
                    ResumableError(
                        f"{key} is {first.get(key)!r} on rank 0 and {value!r} on rank {rank}. Give every rank the same "
                        "seed, settings and whole data set: the run shares out the work and the randomness.",
                        kind="ranks_differ",
                    )
                )

    def _compare(self, before: Settings, settings: Settings, parts: Parts) -> dict[str, str]:
        saved, present = dict(before), dict(settings)
        parts.align(saved, present, self._origin.bundle)
        if not self._has_judged():
            for key in ("monitor", "mode"):
                saved[key] = present[key]  # Nothing depends on them yet, so a misspelt one can be mended.
        if ("validate_every" in saved) != ("validate_every" in present):  # Early stopping was added or removed.
            saved["validate_every"] = present["validate_every"] = None
        return self._permission.check(saved, present)

    def _has_judged(self) -> bool:
        progress = self._origin.bundle.load("run", "progress") if self._origin.bundle else {}
        return bool(progress.get("best_step") or progress.get("stale_validations"))

    def _follow_changes(self) -> None:
        progress = self.progress
        monitored_set = self.description["settings"]["monitor"].partition("/")[0]
        if self._changes.keys() & {"monitor", "mode", f"data.{monitored_set}", f"data.{monitored_set}.samples"}:
            forget_scores(progress)
            self.kept = [[start, step, None] for start, step, _ in self.kept]
        progress.epoch, progress.cur_step = self.plan.resume(self.past["layout"], progress.epoch, progress.cur_step)

    def _stream(self, train: Loader, micro_batches: int, parts: Parts, options: Options) -> StreamFeed:
        if parts.engine.is_rank_independent or options["equal_shares"]:
            raise agreed(
                ResumableError(
                    "Each rank reads an IterableDataset alone: no elastic engine or equal shares.",
                    kind="stream_unshared",
                )
            )
        stream = StreamFeed(train, micro_batches, parts.seeds, self._world, parts.engine.needs_lockstep)
        parts.tracked["train stream"] = Tracked("train stream", stream, per_rank=True)
        return stream

    def _check_bases(self, parts: Parts) -> None:
        for name, present in parts.bases.items():
            saved = self.past.get("bases", {}).get(name, {})
            if differing := self._world.on_first(functools.partial(changed_base, saved, present)):
                change = f"{name} stands on another base: {len(differing)} frozen weights differ, first {differing[0]}"
                self._world.together(functools.partial(self._permission.require, {f"{name}.base": change}))
                self._changes[f"{name}.base"] = change
                parts.engine.keep_present(name, set(differing))
            elif self.resumed:
                parts.bases[name] = saved  # At a resume, weights that `init` gave at first are not the script's.

    def _explain_plan(self) -> None:
        plan, ranks = self.plan, self._world.size
        if plan.micro_batches < ranks:
            self.notes.append(
                f"{ranks - plan.micro_batches} of {ranks} ranks are idle, as micro_batches is {plan.micro_batches}."
            )
        if plan.is_provisional:
            self.notes.append("The new batch plan starts with the next epoch. Until then, steps keep their samples.")
        if plan.left_out:
            self.notes.append(f"Equal shares leave {plan.left_out} samples out of each epoch.")


def _describe_edits(files: list[str]) -> list[str]:
    if not files:
        return []
    more = f", and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
    return [
        f"The code has been edited since the run was saved: {', '.join(files[:_FILES_SHOWN])}{more}. "
        "The run is exact only if it still does the same."
    ]

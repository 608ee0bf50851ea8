"""One start of a run: check that it is the same run, then put everything back where it was."""

import math
from typing import Any

from resumable import fingerprint
from resumable.bundle.write import Part
from resumable.cluster.environment import differences
from resumable.cluster.world import agreed
from resumable.engines import Batching
from resumable.errors import ResumableError
from resumable.feed import Feed
from resumable.loader import Loader
from resumable.options import Options
from resumable.origin import Origin
from resumable.parts import Parts
from resumable.plan import Plan
from resumable.progress import Progress
from resumable.scoring import Standing, forget_scores
from resumable.settings import Permission, Settings, data_settings, plain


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
        origin: Origin,
    ) -> None:
        self._origin, self._world, self._permission = origin, parts.world, permission
        self.number, self.past, self.goes_back = origin.start, origin.past, origin.goes_back
        self.resumed = origin.bundle is not None
        self.notes = origin.notes + parts.engine.notes

        before = self.past.get("settings", {})
        micro_batches = parts.engine.micro_batches(options["micro_batches"] or before.get("micro_batches"))
        self.plan = Plan(train.sampler, parts.seed, micro_batches, self._world.size if options["equal_shares"] else 1)
        self.batching = Batching(micro_batches, train.sampler.limits.get("batch_size"), options["equal_shares"])
        settings = settings | parts.settings() | self._loop_settings(train, options)
        self._check_ranks_agree(settings, options)
        for schedule in parts.schedules:
            schedule.check_mode(options["mode"])
        for tracked in parts.tracked.values():
            tracked.note_members()
        self._changes = self._world.on_first(lambda: self._compare(before, settings, parts)) if self.past else {}
        if self._changes and origin.request and not origin.goes_back:
            raise GoesBackAgain
        self.has_changes = bool(self._changes)
        self.notes += [f"As intended, {change}." for change in self._changes.values()]
        self.description: dict[str, Any] = {"settings": settings, "environment": environment}
        self.description |= {"models": parts.engine.counts(), "request": origin.request}

        self.progress, self.kept = Progress(), self.past.get("kept", [])
        self.scores = _readable(self.past.get("scores", {}))
        if bundle := origin.bundle:
            self.progress = self._world.together(lambda: parts.restore(bundle, set(self._changes)))
            parts.engine.spread_weights()
            self.notes += differences(self.past["environment"], environment)
            self._follow_changes()
        else:
            state = parts.state(self.progress)
            self._world.together(lambda: Part(state))  # State that cannot be stored fails now, not hours from now.
        self._explain_plan()
        self.feed = Feed(
            train, self.plan, self._world, parts.engine.needs_lockstep, self.progress.epoch, self.progress.cur_step
        )

    @property
    def standing(self) -> Standing | None:
        """Of the bundle resumed from."""
        return tuple(self.kept[-1][2]) if self.kept and self.kept[-1][2] else None

    def check_data(self) -> None:
        reordered = any(key.split(".")[0] in ("seed", "train", "micro_batches", "ranks") for key in self._changes)
        if not (saved := self.past.get("next_batch")) or reordered or "data.samples" in self._changes:
            return

        def compare() -> bool:
            present = self.feed.fingerprint()
            return present is None or fingerprint.same(saved, present)

        if not self._world.on_first(compare):
            change = (
                f"the first batch of step {self.progress.step + 1} is not what it was when the run was saved. The "
                "data, its order or its vocabulary has changed, the loop changes the data set, or it draws on a random "
                "generator of its own"
            )
            self._world.together(lambda: self._permission.require({"data": change}))
            self.notes.append(f"As intended, {change}.")
            self.has_changes = True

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
        self.scores.update(_readable(ending["scores"]))
        return True

    def _loop_settings(self, train: Loader, options: Options) -> Settings:
        return {
            **data_settings(train.sampler.settings()),
            "train.seed": train.sampler.seed,
            "micro_batches": self.plan.micro_batches,
            "ranks": self._world.size if options["equal_shares"] else "any",
            "monitor": options["monitor"] or "valid/loss",
            "mode": options["mode"],
        }

    def _check_ranks_agree(self, settings: Settings, options: Options) -> None:
        """Ranks with other data or limits would part ways later, or train on without anyone noticing."""
        own = {key: value for key, value in settings.items() if not key.startswith("config.")} | plain(options)
        first = self._world.on_first(lambda: own)
        differing = self._world.gather([(key, own.get(key)) for key in first | own if first.get(key) != own.get(key)])
        for rank, keys in enumerate(differing):
            for key, value in keys:
                raise agreed(
                    ResumableError(
                        f"{key} is {first.get(key)!r} on rank 0 and {value!r} on rank {rank}. Give every rank the same "
                        "seed, settings and whole data set: the run shares out the work and the randomness."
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
        if self._changes.keys() & {"monitor", "mode", f"data.{monitored_set}.samples"}:
            forget_scores(progress)
            self.kept = [[start, step, None] for start, step, _ in self.kept]
        self.plan.resume(self.past["layout"], progress.cur_step)
        if progress.cur_step >= self.plan.length:  # The data set has shrunk to less than has been seen.
            progress.epoch, progress.cur_step = progress.epoch + 1, 0
            self.plan.start_epoch()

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


def _readable(scores: dict[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in scores.items()}

"""All that a run trains and tracks, as one thing to compare, save and restore."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from resumable.distributed.metric_reduction import MetricReducer
from resumable.distributed.process_group import World, agreed
from resumable.distributed.seeding import Seeds
from resumable.engines import Engine
from resumable.errors import ResumableError
from resumable.history.progress import Progress
from resumable.lifecycle.state.pretrained import base_of
from resumable.lifecycle.state.schedule import Pace, Schedule
from resumable.lifecycle.state.tracked import Tracked, arrange, locate
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import Frozen, digest
from resumable.storage.plain_values import Settings
from resumable.training import init_check
from resumable.training.hugging_face.layout import Layout, layout_of
from resumable.training.hugging_face.tokenizer import TOKENIZERS, Files, stored_files, tokenizer_files
from resumable.training.loss_rules import FIRST_RULES, LATEST_RULES, LossRules
from resumable.training.model_setup import Built, Model, Weights

MakeOptimizer = Callable[[Any], Optimizer | Sequence[Optimizer]]
MakeScheduler = Callable[..., LRScheduler | None]  # From an optimizer, and `total_steps` if it asks for them.
AnyModel = nn.Module | Callable[[], nn.Module] | Model

# A model's name is a key at the top of a bundle and of the settings, beside these.
_RESERVED = {
    "run",
    "modes",
    "ranks",
    "local",
    "tracked",
    "members",
    "average",
    "optimizer",
    "scheduler",
    "config",
    "train",
    "data",
}


def default_optimizer(model: nn.Module) -> Optimizer:
    return AdamW(model.parameters())


def _either(what: str, given: Any, configured: Any) -> Any:
    if configured and given not in (None, default_optimizer):
        raise ResumableError(
            f"Both the script and the engine's config name the {what}. Leave it out of one.", kind="named_twice"
        )
    return configured or given


class Parts:
    def __init__(self, world: World, engine: Engine, seeds: Seeds) -> None:
        self.world, self.engine, self.seeds = world, engine, seeds
        self.exchange = MetricReducer(world)
        self.models: dict[str, nn.Module] = {}
        self.loss_rules = LossRules(self.models)
        self.notes: list[str] = []
        self.bases: dict[str, dict[str, Any]] = {}
        self._layouts: dict[str, Layout] = {}
        self._inits: dict[str, Weights | None] = {}
        # Only rank 0, which describes and compares the run, knows these two.
        self._init_records: dict[str, init_check.Record] = {}
        self._tokenizers: dict[str, Files] = {}
        self.schedules: list[Schedule] = []
        self.tracked: dict[str, Tracked] = {}

    def prepare(
        self,
        name: str | None,
        model: AnyModel,
        optimizer: MakeOptimizer | None,
        scheduler: MakeScheduler | None,
        pace: Pace,
        is_first_start: bool,
    ) -> tuple[nn.Module, Any]:
        name = name or (f"model{len(self.models) + 1}" if self.models else "model")
        if name in self.models or name in _RESERVED or not name.isidentifier():
            raise ResumableError(
                f"A model cannot be named {name!r}. Choose an identifier that is not taken.", kind="bad_model_name"
            )
        for what, function, example in (
            ("optimizer", optimizer, "model: AdamW(model.parameters())"),
            ("scheduler", scheduler, "optimizer: StepLR(optimizer, 10)"),
        ):
            if function is not None and not callable(function):
                raise ResumableError(
                    f"Give a function that builds the {what}, such as `lambda {example}`.", kind="needs_factory"
                )
        if not self.models:
            optimizer = _either("optimizer", optimizer, self.engine.make_optimizer)
            scheduler = _either("scheduler", scheduler, self.engine.make_scheduler)
            for what, function in ("optimizer", optimizer), ("scheduler", scheduler):
                if what in self.engine.configured and function in (None, default_optimizer):
                    raise ResumableError(
                        f'The engine\'s config leaves the {what} to the script ("auto"). Pass {what}=.',
                        kind="left_to_script",
                    )
        key = f"{name}.optimizer" if self.schedules else "optimizer"
        made: Any = None

        def make_optimizers(module: nn.Module) -> dict[str, Optimizer]:
            nonlocal made
            if optimizer is None:
                return {}
            made = optimizer(module)
            several = made if isinstance(made, list | tuple) else [made]
            if not all(isinstance(each, Optimizer) for each in several):
                raise ResumableError(
                    f"The optimizer function returned {made!r}. It must return one or more optimizers.",
                    kind="bad_optimizer",
                )
            return {f"{key}{number + 1 if number else ''}": each for number, each in enumerate(several)}

        setup = model if isinstance(model, Model) else Model(model)
        built = setup.build(is_first_start)
        self.models[name] = built.module
        self.notes += built.notes
        self.bases[name] = base_of(built.module, built.given, built.left_out)
        self._note_init(name, setup.weights, built, is_first_start)
        self._note_hugging_face(name, built, setup.tokenizer)
        optimizers = self.engine.prepare(name, built.module, make_optimizers, self.seeds.init, built.given)
        self.engine.leave_out(name, built.left_out)
        if setup.average:
            self.engine.keep_average(name, setup.average)
        if optimizers and not self.models[name].training:
            self.models[name].train()  # Pretrained models often come in evaluation mode.
        for full_name, each in optimizers.items():
            tag = f"train/{full_name.removesuffix('.optimizer')}" if self.schedules else "train"
            self.schedules.append(Schedule(full_name, tag, each, scheduler, pace))
        return self.models[name], made

    def _note_init(self, name: str, init: Weights | None, built: Built, is_first_start: bool) -> None:
        self._inits[name] = init
        if is_first_start and self.world.rank == 0:
            self._init_records[name] = init_check.record_of(init, built.source) if init and built.source else {}

    def _note_hugging_face(self, name: str, built: Built, tokenizer: Any) -> None:
        if layout := layout_of(built.module, built.left_out):
            self._layouts[name] = layout
        if tokenizer is None:
            return
        if not layout:
            raise ResumableError(
                f"tokenizer= is for exporting a model of transformers or peft, but {name} is a "
                f"{type(built.module).__name__}. Leave it out.",
                kind="bad_tokenizer",
            )
        self._tokenizers[name] = self.world.together(lambda: {} if self.world.rank else tokenizer_files(tokenizer))

    def track(self, name: str, value: Any, per_rank: bool | None) -> Tracked | None:
        """None for a scheduler, which is saved with its optimizer."""
        if name in self.tracked:
            raise ResumableError(f"{name!r} is tracked already. Give each thing its own name.", kind="tracked_twice")
        for schedule in self.schedules:
            if isinstance(value, LRScheduler) and value.optimizer is schedule.optimizer and not schedule.scheduler:
                schedule.scheduler, schedule.pace = value, "user"
                return None
        self.tracked[name] = Tracked(name, value, per_rank)
        return self.tracked[name]

    @property
    def follows_score(self) -> bool:
        return any(schedule.follows_score for schedule in self.schedules)

    def settings(self) -> Settings:
        settings = self.engine.settings()
        for schedule in self.schedules:
            settings |= schedule.settings()
        return settings | {tracked.key: True for tracked in self.tracked.values()}

    def describe(self) -> dict[str, Any]:
        """What the ledger's start record and each manifest say of the models."""
        return {
            "models": self.engine.counts(),
            "bases": self.bases,
            "hugging_face": {name: self._describe_layout(name) for name in self.models},
            "inits": dict(self._init_records),
            "loss_rules": self.loss_rules.version,
        }

    def _describe_layout(self, name: str) -> dict[str, Any]:
        if name not in self._layouts:
            return {}
        return self._layouts[name].describe() | {"has_tokenizer": bool(self._tokenizers.get(name))}

    def tracked_digest(self) -> str:
        return digest([tracked.state() for tracked in self.tracked.values()])

    def align(self, saved: Settings, present: Settings, bundle: Bundle | None) -> None:
        """Make two sets of settings fit to compare: without differences that mean nothing, and with hidden ones."""
        self._follow_loss_rules(bundle)  # Rank 0 describes this start before the bundle is restored.
        if bundle:
            self._follow_hugging_face(bundle)
            self._align_inits(saved, present, bundle)
        stored = bundle.load("run", "schedules") if bundle else {}
        for schedule in self.schedules:
            schedule.comparable(saved, present)
            for key, values in schedule.hidden_change(stored[schedule.name]).items() if schedule.name in stored else ():
                saved[key], present[key] = values
        for name, (before, now) in self.engine.compare_tensors(bundle).items() if bundle else ():
            if saved.get(f"{name}.shapes") == present[f"{name}.shapes"]:  # Or that difference says it all.
                saved[f"{name}.tensors"], present[f"{name}.tensors"] = before, now
        if bundle and any(key.startswith("tracked.") for key in bundle.keys("ranks", "0")):
            saved["ranks"], present["ranks"] = bundle.manifest.info["environment"]["ranks"], self.world.size

    def _align_inits(self, saved: Settings, present: Settings, bundle: Bundle) -> None:
        for name, init in self._inits.items():
            before = bundle.manifest.info.get("inits", {}).get(name)
            now = init_check.present_record(init, before)
            if now is None:
                continue
            self._init_records[name] = now
            if before is not None:
                saved[f"{name}.init"] = init_check.as_setting(before)
                present[f"{name}.init"] = init_check.as_setting(now)

    def _follow_hugging_face(self, bundle: Bundle) -> None:
        for name, layout in self._layouts.items():
            if saved := bundle.manifest.info.get("hugging_face", {}).get(name):
                layout.follow(saved)
            if name not in self._tokenizers:  # A script need not hand it over again.
                self._tokenizers[name] = stored_files(bundle, name)

    def _follow_loss_rules(self, bundle: Bundle | None) -> None:
        self.loss_rules.version = bundle.manifest.info.get("loss_rules", FIRST_RULES) if bundle else LATEST_RULES

    def state(self, progress: Progress) -> dict[str, Any]:
        """This rank's part of a bundle. Every rank calls it."""
        own = self.world.together(lambda: {k: v for each in self.tracked.values() for k, v in each.entries().items()})
        state = {**self.engine.state(), **arrange({**own, "local": (self.engine.local_state(), None)}, self.world)}
        if self.engine.is_rank_independent and (apart := state.get("ranks", {}).get(str(self.world.rank))):
            raise agreed(
                ResumableError(
                    f"The elastic engine needs the same {next(iter(apart))} on every rank.", kind="depends_on_ranks"
                )
            )
        if self.world.rank == 0:
            state["run"] = {
                "progress": {name: value for name, value in vars(progress).items() if name != "seconds"},
                "schedules": {schedule.name: schedule.state_dict() for schedule in self.schedules},
                "precision": self.engine.precision.state_dict(),
            }
            for name, files in self._tokenizers.items():
                if files:
                    state.setdefault(TOKENIZERS, {})[name] = {path: Frozen(data) for path, data in files.items()}
        return state

    def restore(self, bundle: Bundle, changed: set[str]) -> Progress:
        self._follow_loss_rules(bundle)
        run = bundle.load("run")
        progress = Progress(**run["progress"], seconds=bundle.manifest.info["seconds"])
        local = locate(bundle, "local", self.world.rank) or ("ranks", "0", "local")
        self.engine.load(bundle, bundle.load(*local), changed)
        self.engine.precision.load_state_dict(run["precision"])
        elapsed: dict[Pace, int] = {"update": progress.updates, "epoch": progress.epoch, "user": 0}
        for schedule in self.schedules:
            if schedule.name in run["schedules"]:
                schedule.load_state_dict(run["schedules"][schedule.name], changed, elapsed)
            schedule.tell_epochs(progress.epoch)
        for tracked in self.tracked.values():
            tracked.restore(bundle, self.world)
        return progress

"""Opening a run: listen for signals, take the folder, find the checkpoint, and set up the process."""

import contextlib
from os import PathLike

import torch

from resumable.data.supervision import Supervisor, supervised_by
from resumable.distributed import determinism, launcher_link
from resumable.distributed.compiling.selection import GraphSelection
from resumable.distributed.inexact_kernels import InexactKernels
from resumable.distributed.process_group import World
from resumable.distributed.rendezvous import restarted_by
from resumable.distributed.seeding import owning_generators, seed_all
from resumable.errors import Preempted
from resumable.history.bad_samples import BadSamples, stored_names
from resumable.history.trackers.console import Console
from resumable.lifecycle.ending import requeue
from resumable.lifecycle.find_checkpoint import Origin, find_origin, survey
from resumable.lifecycle.loading_notes import LoadingNotes
from resumable.lifecycle.options import LaunchOptions
from resumable.lifecycle.reproduction_guide import ReproductionGuide
from resumable.lifecycle.reproduction_plan import Scratch
from resumable.lifecycle.run_folder import RunFolder
from resumable.lifecycle.run_settings import RunSettings
from resumable.lifecycle.settings import seconds
from resumable.lifecycle.state.compiled_graphs import may_share_graphs
from resumable.lifecycle.stop_requests import Listener
from resumable.samplers import whole_number
from resumable.storage.bundle.reader import Bundle
from resumable.storage.files import locate
from resumable.storage.plain_values import Settings
from resumable.storage.retry import with_retries


class Launch:
    """All that a start has before it knows what it trains.

    Args:
        path: The run's folder or URL.
        world: The ranks.
        options: What the user has given.
        own_settings: Those of the client's that are known already.

    Attributes:
        guide: Is there if `resumable reproduce` has started the script.
    """

    origin: Origin  # Once it is open.

    def __init__(self, path: str | PathLike[str], world: World, options: LaunchOptions, own_settings: Settings) -> None:
        self.path = locate(path, options.storage_options).absolute()
        self.spelled_path = str(path)
        self.options = options
        scratch = Scratch.of_this_process()
        self.guide = ReproductionGuide(scratch, self.path, world) if scratch else None
        self.trackers = () if self.guide else options.trackers  # A reproduction is no experiment to list.
        self.settings = RunSettings(self.path, world, options, own_settings, self.guide)
        self.console = Console(self.settings.redactor, options.verbose, is_silent=world.rank > 0)
        self.console.shows_steps = options.shows_steps
        self.folder = RunFolder(self.path, world)
        time_limit = None if options.time_limit is None else seconds("time_limit", options.time_limit)
        self.listener = Listener(self.path, time_limit)
        self.inexact_kernels = InexactKernels()
        self.graphs = GraphSelection()
        self._world = world
        self._max_bad_samples = whole_number("max_bad_samples", options.max_bad_samples, 0)
        self._resume = False if options.resume is None else options.resume

    def open(self, cleanup: contextlib.ExitStack) -> None:
        """Take the folder and seed the generators. `cleanup` gets all that undoes it. Every rank calls it."""
        world = self._world
        cleanup.push(lambda kind, error, trace: launcher_link.report_error(error))
        cleanup.enter_context(owning_generators())
        cleanup.enter_context(world.watching_for_failure())
        cleanup.callback(self.listener.close)
        self.listener.open(requeue=lambda cause: requeue(Preempted(cause), world))
        # Once the folder is free, and while the signal that a requeue brings is still harmless.
        cleanup.push(lambda kind, error, trace: requeue(error, world))

        if self._resume is False and any(world.gather(restarted_by())):
            self._resume = True
        if self.guide:
            self._resume = True
            self.guide.prepare_folder()
        cleanup.callback(self.folder.close)
        self.folder.take(self._vet, self.listener, self.settings.redactor)
        self.origin = find_origin(self.folder.claim, self._resume, world)
        if self.guide and not self.origin.past:  # For the seed, the threads and the rules that the original began with.
            self.origin.latest_start = self.guide.plan.first_start
        if self.guide and self.origin.checkpoint:
            self.guide.redirect_paths(self.origin.checkpoint)
        launcher_link.report_opening(self.origin.past["step"] if self.origin.checkpoint else 0)
        if self.origin.stays_stopped:
            raise Preempted(self.origin.stays_stopped)
        self.settings.follow(self.origin.settings)
        world.on_first(lambda: self.settings.check_early(self.origin.settings))
        self._supervise_loaders(cleanup)

        options = self.options
        kernels = self.inexact_kernels
        cleanup.enter_context(
            determinism.pinned(options.deterministic, self._threads(), world.device, kernels, options.fills_on_cpu)
        )
        if options.deterministic is not False:
            cleanup.enter_context(self.graphs.installed(may_share_graphs(self.origin.past)))
        seed_all(world.device, self.settings.seeds.init, "init")

    def keep_kernels_deterministic(self) -> None:
        """Before a step, undo what the script has set since the run was opened, such as its own filter for warnings."""
        if self.options.deterministic is not False:
            determinism.pin_again(is_strict=bool(self.options.deterministic))
            self.inexact_kernels.stay_first()

    def go_back_again(self) -> None:
        """Go back to the checkpoint that `resume=` names, although the run has done so before. Every rank calls it."""
        self.origin = find_origin(self.folder.claim, self._resume, self._world, goes_back_again=True)

    def start_again(self, checkpoint: Bundle) -> None:
        """Begin the run's next start in this process, from an earlier `checkpoint`. Every rank calls it."""
        self.folder.claim_next_start(self.listener)
        self.origin = Origin(self.folder.claim.number, checkpoint, request=self.origin.request, goes_back=True)

    def _supervise_loaders(self, cleanup: contextlib.ExitStack) -> None:
        claim = self.folder.claim
        redactor = self.settings.redactor
        notes = LoadingNotes(claim, self.origin.start, self._world, redactor)
        cleanup.callback(notes.close)
        # Also without a budget, as what an earlier start has left out stays left out.
        names = self._world.on_first(lambda: with_retries(lambda: stored_names(self.path)))
        bad_samples = BadSamples(claim, names, self._max_bad_samples, redactor, notes.left_out)
        cleanup.enter_context(supervised_by(Supervisor(notes.add, bad_samples)))

    def _vet(self) -> int:
        origin, _ = survey(self.path, self._resume)
        self.settings.check_early(origin.settings)
        return origin.start

    def _threads(self) -> int:
        """Their number changes bits, so a resume on as many ranks takes the number that the run had."""
        before = self.origin.past.get("environment", {})
        if self.options.threads:
            return self.options.threads
        return before["threads"] if before.get("ranks") == self._world.size else torch.get_num_threads()

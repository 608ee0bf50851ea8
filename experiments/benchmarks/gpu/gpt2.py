"""The step of GPT-2 small, which keeps the device busy: what resumable adds to it, and what determinism costs."""

import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from experiments.benchmarks.gpu.jobs import gpt2_job
from experiments.benchmarks.gpu.loops import OURS, AccelerateLoop, BareLoop, Kernels, fit, turn_order
from experiments.benchmarks.gpu.results import Goal, Result, with_spread
from experiments.benchmarks.gpu.setup import Setup

BARE = "A bare loop, the same kernels"
ACCELERATE = "Accelerate, the same kernels"
READING = "A bare loop, the same kernels, reading the loss"
DEFAULT = "A bare loop, torch's default kernels"
OTHER_FILLING = "A bare loop, deterministic kernels, new tensors {}"


def measure(setup: Setup) -> Result:
    """Time the contenders in turns. Ending a run saves all its state, so the peers interrupt one long `fit`."""
    warm_up, rounds, steps = (2, 2, 2) if setup.small else (5, 5, 12)
    job = gpt2_job(setup.small)
    result = Result("gpt2", "The step of GPT-2 small")
    bare = BareLoop(job, setup.device)
    accelerate = None
    with result.attempt("Accelerate"):
        loop = AccelerateLoop(job, setup.device)
        next(loop)  # Starts its loader's workers.
        accelerate = loop
    times: dict[str, list[float]] = {OURS: []}

    def time_peer(loop: Iterator[None], kernels: Kernels, count: int) -> float:
        def work() -> float:
            with kernels.in_use():
                return setup.time_steps(loop, count)

        # In another thread, as this one is in the middle of our step, and under its autocast.
        return peers_thread.submit(work).result()

    def take_turns() -> Iterator[None]:
        """Each `yield` lets `fit` take one step."""
        yield from [None] * warm_up
        same = Kernels.like_the_run()
        peers: dict[str, tuple[Iterator[None], Kernels]] = {BARE: (bare, same)}
        peers[READING] = BareLoop(job, setup.device, reads_loss=True), same
        if accelerate:
            peers[ACCELERATE] = accelerate, same
        peers[OTHER_FILLING.format("not filled" if same.fills else "filled")] = bare, Kernels(True, not same.fills)
        peers[DEFAULT] = bare, Kernels(deterministic=False, fills=False)
        result.notes.append(f"The run {'fills' if same.fills else 'does not fill'} new tensors before their use.")
        for name, peer in peers.items():
            time_peer(*peer, count=min(warm_up, 3))
            times[name] = []

        for number in range(rounds):
            for name in turn_order(list(times), number):
                if name == OURS:
                    began = setup.now()
                    yield from [None] * steps
                    times[name].append((setup.now() - began) / steps)
                else:
                    times[name].append(time_peer(*peers[name], count=steps))

    turns = take_turns()
    with ThreadPoolExecutor(1) as peers_thread:
        fit(job, setup.device, setup.scratch / "run", warm_up + rounds * steps + 1, lambda: next(turns, None))

    model = "A toy of GPT-2's build" if setup.small else "GPT-2 small, with 124 million parameters,"
    result.method = (
        f"{model} trains on batches of {job.batch_size} sequences of {len(job.data[0]) - 1:,} tokens, in bf16, with "
        f"fused AdamW, clipping and {job.workers} loader workers. `run.fit` and its peers take turns in {rounds} "
        f"rounds of {steps} steps. The peers never wait for the device, but for the one that reads the loss in each "
        "step. A figure is the median of the rounds, with the lowest and the highest in brackets."
    )
    _report(times, result)
    return result


def _report(times: dict[str, list[float]], result: Result) -> None:
    def excess(name: str, floor: str) -> list[float]:
        return [own / other - 1 for own, other in zip(times[name], times[floor], strict=True)]

    result.figures = times
    result.table = [["Loop", "Step, in ms", "Beyond the bare loop with the same kernels, in %"]]
    for name, each in times.items():
        beyond = "" if name == BARE else with_spread(excess(name, BARE), 100, digits=2)
        result.table.append([name, with_spread(each, 1e3, digits=2), beyond])
    cost = statistics.median(excess(BARE, DEFAULT))
    result.notes.append(f"The run's deterministic kernels change the time of the bare step by {cost:+.1%}.")
    added = statistics.median(excess(OURS, BARE))
    wanted = "The goal is a step within 1% of the bare loop's with the same kernels."
    result.goals.append(Goal(wanted, f"The difference is {added:+.2%}.", is_met=added <= 0.01))

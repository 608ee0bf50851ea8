"""What it costs to resume with part of the state missing, for the spoken-digit classifier.

python -m experiments.studies.sloppy_resume --data free-spoken-digit-dataset/recordings --out runs/sloppy --resume \
    --preempt-every 60 --withhold optimizer

A run's own data position and randomness are derived from its step, so they cannot be lost. This script therefore does
what a usual one does: it reads its own DataLoader, and seeds its generators once, at launch. The run counts the steps
and keeps the state. After each preemption everything is built anew, and knows only what it finds in the bundle.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import resumable as rs
from experiments.speech import Digits, classifier, loss, split_files
from samplers import StatefulDistributedSampler


def endless(data: Digits, sampler: StatefulDistributedSampler) -> Iterator[Any]:
    epoch = sampler.epoch
    while True:
        sampler.set_epoch(epoch)  # Keeps a position that was just loaded.
        # Without a generator of its own, a DataLoader draws on the global one each time that it starts.
        yield from DataLoader(data, batch_sampler=sampler, generator=torch.Generator())
        epoch += 1


def launch(args: argparse.Namespace, data: dict[str, Digits]) -> None:
    with rs.Run(args.out, seed=args.seed, config=args, resume=args.resume) as run:
        model, optimizer = run.prepare(
            classifier(),
            lambda model: torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.05),
            lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps),
        )
        sampler = run.track("sampler", StatefulDistributedSampler(data["train"], args.batch_size, seed=args.seed))
        python_stream, torch_stream = random.Random(args.seed), torch.Generator().manual_seed(args.seed)
        if args.withhold != "random":  # Otherwise each launch repeats the first one's augmentation and dropout draws.
            run.track("python", python_stream)
            run.track("torch", torch_stream)

        ticks = rs.Loader(range(len(data["train"])), batch_size=args.batch_size)
        validation = rs.Validation(model, loss, rs.Loader(data["valid"], batch_size=args.batch_size))
        steps = run.steps(ticks, validation=validation, max_steps=args.steps, micro_batches=1)
        if args.withhold == "optimizer":  # The rate's schedule is kept; Adam's moments and their count are not.
            optimizer.state.clear()
        if args.withhold == "position":  # The epoch's number is kept, and the epoch starts again.
            sampler.set_epoch(sampler.epoch, 0)
        batches = endless(data["train"], sampler)

        for step in steps:
            for _ in step:
                random.setstate(python_stream.getstate())
                torch.set_rng_state(torch_stream.get_state())
                features, digits = next(batches)
                step.backward(loss(model, (features.to(run.device), digits.to(run.device))))
                python_stream.setstate(random.getstate())
                torch_stream.set_state(torch.get_rng_state())
            step.update(clip_norm=5.0)
            if args.preempt_every and step.every(args.preempt_every):
                run.preempt()
        run.validate(model, loss, {"test": rs.Loader(data["test"], batch_size=args.batch_size)})


def main() -> None:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of WAV files")
    parser.add_argument("--steps", type=int, default=615, help="by default, 15 epochs")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--preempt-every", type=int, default=0, help="steps; 0 is never")
    parser.add_argument("--withhold", choices=["nothing", "position", "optimizer", "random"], default="nothing")
    args = parser.parse_args()
    data = {name: Digits(files, augment=name == "train") for name, files in split_files(args.data).items()}
    while True:
        try:
            return launch(args, data)
        except SystemExit:
            if rs.read(args.out).cause != "run.preempt() was called":  # A real preemption ends the process.
                raise
            args.resume = True


if __name__ == "__main__":
    main()

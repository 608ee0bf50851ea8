"""A language model meets a stretch of corrupt text. Without the spike guard it diverges, and with it, it recovers.

python experiments/divergence.py --out runs/unguarded
python experiments/divergence.py --out runs/guarded --guard --resume
"""

import random

import torch

import resumable as rs
from experiments.language_model import LanguageModel, collate, loss, read_passages

BATCH_SIZE = 16
CONTEXT = 64
STEPS = 400
CORRUPT_STEPS = range(200, 215)


def corpus() -> tuple[list[bytes], list[bytes]]:
    """Passages to train on, in their order, and passages to hold out."""
    passages = read_passages(None, CONTEXT)
    random.Random(0).shuffle(passages)
    train = passages[: STEPS * BATCH_SIZE]
    # As a broken export leaves it: one byte, again and again.
    for step in CORRUPT_STEPS:
        train[(step - 1) * BATCH_SIZE : step * BATCH_SIZE] = [bytes([step]) * CONTEXT] * BATCH_SIZE
    return train, passages[-256:]


def main() -> None:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--guard", action="store_true", help="train with rs.SpikeGuard()")
    parser.add_argument("--lr", type=float, default=0.5)
    args = parser.parse_args()
    train, held_out = corpus()
    with rs.Run(args.out, seed=args.seed, config=args, resume=args.resume, may_change=args.may_change) as run:
        run.fit(
            LanguageModel(width=64, layers=2, context=CONTEXT, dropout=0.1),
            loss,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), args.lr, momentum=0.9),
            train=rs.Loader(train, batch_size=BATCH_SIZE, shuffle=False, collate_fn=collate),
            valid=rs.Loader(held_out, batch_size=64, collate_fn=collate),
            validate_every=50,
            spike_guard=rs.SpikeGuard(go_back=20) if args.guard else None,
        )


if __name__ == "__main__":
    main()

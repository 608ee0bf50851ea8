"""`rs.argument_parser`: a command line for training scripts."""

import argparse
from typing import Any

import jsonargparse

_RANDOM_SOURCES = ("init", "order", "augment", "dropout")


def argument_parser(description: str | None = None) -> Any:
    """Replaces `argparse.ArgumentParser()` with a parser that already has the arguments that every run needs.

    These are `--out`, `--resume`, `--may-change`, `--seed`, and `--seeds.init`, `--seeds.order`, `--seeds.augment`
    and `--seeds.dropout`. Add your own with `add_argument`. Their names may be dotted, and `--config FILE` reads any
    of them from a YAML file.

    Args:
        description: The text at the top of the script's `--help`.

    Returns:
        A `jsonargparse.ArgumentParser`.

    Example:
        >>> parser = rs.argument_parser("Train a classifier.")
        >>> _ = parser.add_argument("--optim.lr", type=float, default=0.1)
        >>> args = parser.parse_args(["--out", "runs/slow", "--resume", "--optim.lr", "0.01"])
        >>> args.out, args.resume, args.seed, args.optim.lr
        ('runs/slow', True, 1, 0.01)
    """
    parser = jsonargparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--config", action="config", help="a YAML file of arguments; later ones override it")
    parser.add_argument("--out", type=str, required=True, help="the run's folder or URL")
    parser.add_argument("--resume", action="store_true", help="continue the run, or start it if there is none")
    parser.add_argument(
        "--may-change", type=str, nargs="+", action="extend", metavar="NAME", help="settings that differ on purpose"
    )
    parser.add_argument("--seed", type=int, default=1)
    for source in _RANDOM_SOURCES:
        parser.add_argument(f"--seeds.{source}", type=int, metavar="SEED", help="by default, --seed")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # The deepspeed launcher adds it.
    return parser

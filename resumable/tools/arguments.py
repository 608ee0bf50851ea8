"""A command line for experiment scripts."""

import argparse
from typing import Any

import jsonargparse


def argument_parser(description: str | None = None) -> Any:
    """Like argparse's, with the arguments that every run has. Names may be dotted, and `--config` reads a YAML file."""
    parser = jsonargparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--config", action="config", help="a YAML file of arguments; later ones override it")
    parser.add_argument("--out", type=str, required=True, help="the run's folder or URL")
    parser.add_argument("--resume", action="store_true", help="continue the run, or start it if there is none")
    parser.add_argument(
        "--may-change", type=str, nargs="+", action="extend", metavar="NAME", help="settings that differ on purpose"
    )
    parser.add_argument("--seed", type=int, default=1)
    for source in "init", "order", "augment", "dropout":
        parser.add_argument(f"--seeds.{source}", type=int, metavar="SEED", help="by default, --seed")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # The deepspeed launcher adds it.
    return parser

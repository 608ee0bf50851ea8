"""The look that all of a report's figures share."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib

from resumable.terminal_text import printable

COLOUR_COUNT = 10  # In matplotlib's cycle.
FIGURE_WIDTH = 10.0  # In inches.

_LONGEST_LABEL = 40
_STYLE: Any = {
    "text.parse_math": False,  # A $ in a name is a dollar.
    "svg.fonttype": "none",
    "svg.hashsalt": "resumable",  # The same report gives the same file.
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Apply the style. Both make a figure and write it inside this block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws an SVG's text with its own fonts.
        yield


def variant_colour(index: int) -> str:
    """A variant's colour, which is the same in every figure.

    Args:
        index: The variant's place in the report, with 0 for the baseline.
    """
    return f"C{index % COLOUR_COUNT}"


def label(name: str) -> str:
    """Make a name printable, and cut out its middle if it is too long for a figure.

    Args:
        name: A variant, a metric or a seed.
    """
    text = printable(name)
    if len(text) <= _LONGEST_LABEL:
        return text
    half = _LONGEST_LABEL // 2
    return f"{text[: half - 1]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"

"""Matplotlib charts rendered to SVG, in a shared style."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from stancelab.errors import escape_control_characters

COLOURS = ("#0b63b6", "#d9730d", "#2a8a57", "#8e4ec6", "#c2334d", "#0f8b99", "#8a6d1d", "#d45fb0")
GREY = "#566070"

# Text is not converted to paths, so the browser's fonts render any script. A $ in a name is not parsed as math.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stancelab",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e2e6ec",
    "legend.frameon": False,
}
# Omitting the date makes the SVG output deterministic.
_EMPTY_METADATA = dict.fromkeys(("Date", "Creator", "Type", "Format"))


@dataclass
class Chart:
    """A Matplotlib figure and its SVG rendering."""

    figure: Figure
    # The SVG document. It is set when the `create_chart` block exits.
    svg: str = ""


@contextmanager
def create_chart(width_inches: float, height_inches: float) -> Iterator[Chart]:
    """Yield a chart to draw on, and render it to SVG on exit. Up to about 5 inches wide, it is legible on a phone."""
    buffer = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        chart = Chart(Figure(figsize=(width_inches, height_inches), layout="constrained"))
        yield chart
        chart.figure.savefig(buffer, format="svg", metadata=_EMPTY_METADATA)
    chart.svg = buffer.getvalue()


def format_chart_label(name: object, max_length: int = 40) -> str:
    """Return a user-supplied name as one line of at most `max_length` characters, all valid in XML."""
    line = escape_control_characters(" ".join(str(name).split())).encode(errors="replace").decode()
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def to_data_uri(svg: str) -> str:
    """Encode an SVG document as the source of an <img> element, where it cannot run scripts."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()

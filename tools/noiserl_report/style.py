"""The size, colors, title and legend that all figures share."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

RC_PARAMS: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "axes.titley": 1.0,  # Automatic positioning measures every tick label, which is slow.
    "figure.labelsize": "medium",
    "font.size": 8,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.title_fontsize": 7,
    "pdf.fonttype": 42,  # Publishers reject the default Type 3 fonts.
    "savefig.dpi": 250,
    "text.parse_math": False,  # A $ in a user's flag stays text.
}
# The Okabe-Ito palette, which is safe for color-blind readers, without its faint yellow.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
LINES = [{"color": color, "linestyle": dashes} for dashes in ("-", "--") for color in COLORS]
CHARACTER_WIDTH = 0.066  # All lengths are in inches.
TEXT_LINE_HEIGHT = 0.16


def wrap_text(text: str, width: float) -> str:
    character_count = int(width / CHARACTER_WIDTH)
    has_long_word = any(len(word) > character_count for word in text.split())
    return textwrap.fill(
        text, character_count, max_lines=4, placeholder="…", break_on_hyphens=has_long_word
    )


def format_env(env: str, width: float) -> str:
    """Drop the module from a module:id."""
    return wrap_text(env.rpartition(":")[2], width)


@dataclass
class Style:
    width: float
    smoothing_window: int
    labels: list[str]  # The index of a label selects its color and line style.
    common_prefix: str  # the script's name, if every label continues after it
    note: str = ""  # appended to every caption

    def format_label(self, label: str, width: float) -> str:
        return wrap_text(label.removeprefix(self.common_prefix), width)

    def get_line(self, label: str) -> dict[str, Any]:
        return LINES[self.labels.index(label)]

    def create_panels(
        self, count: int, height: float, min_width: float = 2.1, min_aspect_ratio: float = 0
    ) -> tuple[Figure, list[Axes]]:
        """Create a figure with as many panels in each row as its width allows."""
        row_count = math.ceil(count / max(1, int(self.width / min_width)))
        column_count = math.ceil(count / row_count)
        height = max(height, min_aspect_ratio * self.width / column_count)
        figure = Figure(figsize=(self.width, row_count * height), layout="constrained")
        return figure, [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]

    def annotate(self, figure: Figure, env: str, caption: str, labels: list[str]) -> Figure:
        """Add a title and a legend under the caption, and make the figure taller by as much."""
        artists: list[Any] = [figure.suptitle(format_env(env, self.width))] if env else []
        if caption or self.note:
            handle_width = 0.45
            texts = [self.format_label(label, self.width - handle_width) for label in labels]
            entry_width = handle_width + CHARACTER_WIDTH * max(map(len, texts), default=0)
            legend = figure.legend(
                [Line2D([], [], **self.get_line(label)) for label in labels],
                texts,
                loc="outside lower center",
                ncols=max(1, int(self.width / entry_width)),
                title=wrap_text(f"{caption} {self.note}", 1.25 * self.width),  # a smaller font
            )
            legend.get_title().set_multialignment("center")
            artists.append(legend)
        added_height = sum(artist.get_window_extent().height / figure.dpi for artist in artists)
        figure.set_figheight(figure.get_figheight() + added_height + 0.1)
        return figure

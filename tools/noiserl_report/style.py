"""The size, colors, legend and caption that all figures share."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from noiserl_report.groups import Group

RC_PARAMS: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "figure.labelsize": "medium",
    "figure.titlesize": "large",
    "font.size": 8,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "pdf.fonttype": 42,  # Publishers reject the default Type 3 fonts.
    "savefig.dpi": 250,
    "text.parse_math": False,  # A $ in a user's flag stays text.
}
# The Okabe-Ito palette, which is safe for color-blind readers, without its faint yellow.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
LINE_STYLES = ["-", "--"]
MAX_PLOTTED_GROUPS = len(COLORS) * len(LINE_STYLES)
CAPTION_FONT_SIZE = 7
# In inches:
COLUMN_WIDTH = 3.3
MIN_PANEL_WIDTH = 2.1
TEXT_LINE_HEIGHT = 0.16
CHARACTER_WIDTH = 0.066


@dataclass
class Style:
    width: float  # of every figure, in inches
    smoothing_window: int
    labels: list[str]  # The index of a label selects its color and line style.
    common_prefix: str  # the script's name, if every label continues after it
    note: str = ""  # appended to every caption

    def format_label(self, label: str, width: float) -> str:
        return wrap_text(label.removeprefix(self.common_prefix), width)

    def get_color(self, label: str) -> str:
        return COLORS[self.labels.index(label) % len(COLORS)]

    def get_line_style(self, label: str) -> Any:
        return LINE_STYLES[self.labels.index(label) // len(COLORS)]


def create_style(groups: list[Group], width: float, smoothing_window: int) -> Style:
    labels = list(dict.fromkeys(group.label for group in groups))
    prefix = f"{groups[0].name} " if groups else ""
    if not all(label.startswith(prefix) for label in labels):
        prefix = ""
    return Style(width, smoothing_window, labels, common_prefix=prefix)


def wrap_text(text: str, width: float) -> str:
    """Break text into at most four lines of the given width in inches."""
    character_count = int(width / CHARACTER_WIDTH)
    has_long_word = any(len(word) > character_count for word in text.split())
    return textwrap.fill(
        text, character_count, max_lines=4, placeholder="…", break_on_hyphens=has_long_word
    )


def get_env_title(env: str) -> str:
    """Drop the module from a module:id."""
    return env.rpartition(":")[2]


def grow_figure(figure: Figure, text_line_count: float) -> None:
    figure.set_figheight(figure.get_figheight() + text_line_count * TEXT_LINE_HEIGHT)


def create_panels(
    style: Style,
    panel_count: int,
    panel_height: float,
    min_panel_width: float = MIN_PANEL_WIDTH,
    min_aspect_ratio: float = 0,
) -> tuple[Figure, list[Axes]]:
    """Create a figure with as many panels in each row as its width allows."""
    max_column_count = max(1, int(style.width / min_panel_width))
    row_count = math.ceil(panel_count / max_column_count)
    column_count = math.ceil(panel_count / row_count)
    panel_height = max(panel_height, min_aspect_ratio * style.width / column_count)
    figure = Figure(figsize=(style.width, row_count * panel_height), layout="constrained")
    panels = []
    for index in range(panel_count):
        panels.append(figure.add_subplot(row_count, column_count, index + 1))
    return figure, panels


def add_title(figure: Figure, env: str) -> None:
    title = wrap_text(get_env_title(env), figure.get_figwidth())
    figure.suptitle(title)
    grow_figure(figure, 0.5 + len(title.splitlines()))


def format_caption(style: Style, caption: str) -> str:
    return wrap_text(f"{caption} {style.note}", 1.25 * style.width)  # Its font is smaller.


def add_caption(figure: Figure, style: Style, caption: str) -> None:
    """Add a caption to a figure that has no legend."""
    text = format_caption(style, caption)
    figure.supxlabel(text, fontsize=CAPTION_FONT_SIZE)
    grow_figure(figure, len(text.splitlines()))


def add_legend(figure: Figure, style: Style, groups: list[Group], caption: str) -> None:
    """Add a legend below the panels. Its title is the caption."""
    handle_width = 0.45
    handles = []
    texts = []
    for label in dict.fromkeys(group.label for group in groups):
        line_style = style.get_line_style(label)
        handles.append(Line2D([], [], color=style.get_color(label), linestyle=line_style))
        texts.append(style.format_label(label, style.width - handle_width))
    entry_width = handle_width + CHARACTER_WIDTH * max(len(text) for text in texts)
    column_count = max(1, min(len(texts), int(style.width / entry_width)))
    legend = figure.legend(
        handles,
        texts,
        loc="outside lower center",
        ncols=column_count,
        title=format_caption(style, caption),
        title_fontsize=CAPTION_FONT_SIZE,
    )
    legend.get_title().set_multialignment("center")
    legend_height = legend.get_window_extent().height / figure.dpi
    grow_figure(figure, legend_height / TEXT_LINE_HEIGHT)

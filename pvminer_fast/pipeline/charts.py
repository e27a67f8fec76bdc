"""The report's figures, each as an SVG image that can stand inside the page."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter
from matplotlib.transforms import Bbox

from pvminer_fast.annotations.confusions import Counts
from pvminer_fast.annotations.scores import Score

COLOURS = ("#6b7280", "#0b69c7")  # SFT or training, then preference training or validation
_HEAT_MAP_LABELS, _NAME_LENGTH = 15, 32
# Labels are the user's text: a `$` in one is no formula, and the browser's fonts draw any script.
styled = rc_context(
    {
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "report",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "figure.constrained_layout.use": True,
    }
)

Log = Sequence[Mapping[str, float]]


def as_svg(figure: Figure) -> str:
    image = io.StringIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return image.getvalue()


def _as_address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(as_svg(figure).encode()).decode()


@styled
def f1_against_frequency(frequency: Mapping[str, int], scores: Mapping[str, Mapping[str, Score]]) -> str:
    """A point for each label and model, and a line between a label's points."""
    figure = Figure(figsize=(9.6, 2.8 + 0.07 * min(40, len(frequency))))
    axes = figure.subplots()
    labels = [label for label, score in next(iter(scores.values())).items() if score.gold]
    counts = [frequency.get(label, 0) for label in labels]
    f1s = [[100 * per_class[label].f1 for label in labels] for per_class in scores.values()]
    axes.vlines(counts, f1s[0], f1s[-1], color="#d1d5db", zorder=0)
    for title, f1, colour, size in zip(scores, f1s, COLOURS, (60, 16), strict=False):
        axes.scatter(counts, f1, s=size, color=colour, edgecolors="white", linewidths=0.5, label=title)
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set(xlabel="Training messages with the label", ylabel="Test F1", ylim=(-4, 104))
    axes.set_xlim(min(counts, default=0) / 3 - 0.3, 3 * max([1, *counts]))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside upper center", ncols=2)
    _name_points(figure, axes, list(zip(labels, counts, f1s[-1], strict=True)))
    return _as_address(figure)


def _name_points(figure: Figure, axes: Axes, points: Sequence[tuple[str, int, float]]) -> None:
    """Each name goes to the nearest height at which it covers no other name and no point."""
    figure.draw_without_rendering()
    frame, step = axes.get_window_extent(), 10 * figure.dpi / 72
    spots = [axes.transData.transform(point[1:]) for point in points]
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in spots]
    for (label, *point), (x, y) in zip(points, spots, strict=True):
        name = label if len(label) <= _NAME_LENGTH else label[: _NAME_LENGTH - 1] + "\u2026"
        options = (
            (
                lines,
                gap,
                Bbox.from_bounds(min(x + gap, x + gap + width), y + (lines - 0.5) * step, abs(width), 0.98 * step),
            )
            for lines in sorted(range(-40, 41), key=abs)
            for gap, width in ((9, 0.5 * step * len(name)), (-9, -0.5 * step * len(name)))
        )
        inside = (each for each in options if frame.contains(*each[2].min) and frame.contains(*each[2].max))
        if free := next((each for each in inside if not each[2].count_overlaps(taken)), None):
            lines, gap, box = free
            taken.append(box)
            side, line = "left" if gap > 0 else "right", {"arrowstyle": "-", "color": "#d1d5db", "lw": 0.6}
            style: dict[str, Any] = {
                "ha": side,
                "va": "center",
                "size": 8,
                "arrowprops": line | {"relpos": (gap < 0, 0.5)} if lines else None,
            }
            axes.annotate(
                name, (point[0], point[1]), (0.72 * gap, 10 * lines), textcoords="offset points", **style
            ).set_in_layout(False)


@styled
def heat_map(counts: Counts, others: Sequence[Counts]) -> str:
    """Gold labels against the labels given. Maps of the same `others` share their rows, columns and colours."""
    cells = [(gold, given, count) for table in others for gold, row in table.items() for given, count in row.items()]
    rows = _most_counted([(gold, count) for gold, _, count in cells])
    columns = _most_counted([(given, count) for _, given, count in cells])
    grid = np.array([[counts.get(gold, {}).get(given, 0) for given in columns] for gold in rows])
    top = max(count for *_, count in cells)
    margin = 0.07 * max(map(len, rows + columns))
    figure = Figure(figsize=(1.0 + margin + 0.3 * len(columns), 0.9 + 0.7 * margin + 0.27 * len(rows)))
    axes = figure.subplots()
    axes.pcolormesh(grid, cmap="Blues", vmin=0, vmax=top, edgecolors="white")
    for row, column in zip(*grid.nonzero(), strict=True):
        colour = "white" if grid[row, column] > 0.55 * top else "black"
        axes.text(column + 0.5, row + 0.5, str(grid[row, column]), ha="center", va="center", color=colour, size=8)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.set(xlabel="Predicted", ylabel="Gold")
    axes.invert_yaxis()
    return _as_address(figure)


def _most_counted(counts: Sequence[tuple[str, int]]) -> list[str]:
    totals: Counter[str] = Counter()
    for label, count in counts:
        totals[label] += count
    return [label for label, _ in totals.most_common(_HEAT_MAP_LABELS)]


@styled
def curve(name: str, training: Log, validation: Log) -> str:
    figure = Figure(figsize=(3.2, 2.3))
    axes = figure.subplots()
    for title, log, colour, style in zip(
        ("training", "validation"), (training, validation), COLOURS, ("-", "o--"), strict=True
    ):
        if points := [(line["step"], line[name]) for line in log if name in line]:
            steps, values = zip(*points, strict=True)
            axes.plot(steps, values, style if len(points) > 1 else "o", color=colour, label=title, lw=1, ms=4)
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.legend(loc="outside upper center", ncols=2)
    return _as_address(figure)

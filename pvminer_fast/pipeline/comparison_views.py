"""A comparison as tables and as a plot."""

from collections.abc import Iterator
from typing import NamedTuple

import matplotlib.figure

from pvminer_fast.annotations.scores import METRICS
from pvminer_fast.config.arms import BASELINE, CONTROL
from pvminer_fast.pipeline import charts
from pvminer_fast.pipeline.comparison import MEAN, SUMMARIES, Comparison, Figure
from pvminer_fast.pipeline.phrases import gain, percent

NOTE = (
    "F1 is the mean over seeds, ± their standard deviation where there are several. The 95% intervals resample the "
    "same messages for both arms. They cover the choice of messages, not of seeds. Choose on validation, never on test."
)
_WITH_GAINS = METRICS | {MEAN: SUMMARIES[MEAN]}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def tables(comparison: Comparison) -> Iterator[tuple[str, list[Table]]]:
    """For each split, a heading and its tables: F1, then the gains over SFT and over the control."""
    seeds = ", ".join(map(str, comparison.seeds))
    for split, found in comparison.splits.items():
        arms = {arm: figures | found.summaries[arm] for arm, figures in found.arms.items()}
        own = [
            Table(
                ["F1", *METRICS.values(), *SUMMARIES.values()],
                [[arm, *map(_spread, figures.values())] for arm, figures in arms.items()],
            )
        ]
        for other in (BASELINE, CONTROL):
            gains = {
                arm: [figure.against.get(other) if (figure := figures[name]) else None for name in _WITH_GAINS]
                for arm, figures in arms.items()
            }
            if rows := [[arm, *map(gain, row)] for arm, row in gains.items() if any(row)]:
                own.append(Table([f"Against {other}", *_WITH_GAINS.values()], rows))
        heading = f"{split.capitalize()}: {found.messages:,} messages, seed{'s' * (len(comparison.seeds) > 1)} {seeds}"
        yield heading, own


def _spread(figure: Figure | None) -> str:
    if figure is None:
        return percent(None)
    return percent(figure.mean) + ("" if figure.deviation is None else f" ± {percent(figure.deviation)}")


def as_markdown(comparison: Comparison) -> str:
    blocks = ["# Comparison", NOTE, "![Gains over SFT](comparison.svg)"]
    for heading, own in tables(comparison):
        blocks.append(f"## {heading}")
        for header, rows in own:
            lines = [header, ["---", *["--:"] * len(header[1:])], *rows]
            blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(blocks) + "\n"


@charts.styled
def as_svg(comparison: Comparison) -> str:
    """Each arm's gain over SFT with its interval, and a tick for each seed. A row of panels is a split."""
    arms = [arm for arm in next(iter(comparison.splits.values())).arms if arm != BASELINE]
    plot = matplotlib.figure.Figure(figsize=(9, len(comparison.splits) * (0.8 + 0.27 * len(arms)) + 0.3))
    grid = plot.subplots(len(comparison.splits), len(METRICS), sharey=True, squeeze=False)
    grey, blue = charts.COLOURS
    for panels, (split, found) in zip(grid, comparison.splits.items(), strict=True):
        for axes, (metric, title) in zip(panels, METRICS.items(), strict=True):
            axes.axvline(0, color="#d1d5db", zorder=0)
            for place, arm in enumerate(arms):
                figure, baseline = found.arms[arm][metric], found.arms[BASELINE][metric]
                if figure is None or baseline is None:
                    axes.set_xticks([0], ["does not apply"])
                    continue
                mean = figure.against[BASELINE]
                by_seed = [100 * (own - other) for own, other in zip(figure.by_seed, baseline.by_seed, strict=True)]
                axes.hlines(place, *(100 * end for end in mean.interval), color=blue)
                axes.plot(by_seed, [place] * len(by_seed), "|", color=grey, ms=9)
                axes.plot(100 * mean.f1, place, "o", color=blue, ms=4)
            axes.set(title=f"{title}, {split}", ylim=(len(arms) - 0.5, -0.5))
            axes.set_yticks(range(len(arms)), arms)
    plot.supxlabel("F1 against SFT: the mean, its 95% interval, and a tick for each seed", size=9)
    return charts.as_svg(plot)

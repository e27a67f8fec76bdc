"""The report's plots, as SVG text."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.report.comparison import Comparison
from benchmarks.report.planner import Projections
from benchmarks.report.tables import job_of
from pvminer_fast.planning.plan import GPU_COUNTS

_styled = rc_context({"svg.fonttype": "none", "svg.hashsalt": "report", "font.size": 9, "legend.frameon": False})


def _as_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()


@_styled
def ratios(comparisons: Sequence[Comparison]) -> str:
    figure = Figure(figsize=(8, 1 + 0.5 * len(comparisons)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(comparisons))
    series = {
        "Speed, at least": ([each.least_ratio for each in comparisons], "#0b69c7", -0.2),
        "FLOPs saved": ([each.flop_ratio for each in comparisons], "#b6bcc6", 0.2),
    }
    for name, (values, colour, shift) in series.items():
        axes.bar_label(axes.barh(places + shift, values, 0.4, color=colour, label=name), fmt="%.1fx", padding=3)
    labels = [f"{', '.join(job_of(each.peer).values())}, against {each.peer.settings['side']}" for each in comparisons]
    axes.set(yticks=places, yticklabels=labels, xlabel="Ours over the peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend()
    return _as_svg(figure)


@_styled
def scaling(projections: Projections) -> str:
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(projections), sharex=True, sharey=True)
    for axes, (model, by_gpu) in zip(panels, projections.items(), strict=True):
        for gpu, estimates in by_gpu.items():
            rates = [one.pairs_per_second if one.fits else np.nan for one in estimates]
            axes.loglog(GPU_COUNTS, rates, marker="o", markersize=3, linestyle="--", label=gpu)
        axes.set(title=model, xlabel="GPUs", xticks=GPU_COUNTS, xticklabels=list(map(str, GPU_COUNTS)))
        axes.minorticks_off()
    panels[0].set_ylabel("Pairs/s (projected)")
    panels[0].legend()
    return _as_svg(figure)

"""How figures are written, in the terminal and in the report."""

from pvminer_fast.annotations.scores import Difference, Metric

RATES = {
    "valid_json": "valid JSON",
    "valid_labels": "valid labels",
    "verbatim_spans": "verbatim Spans",
    "cut_off": "cut off",
}


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def with_interval(metric: Metric) -> str:
    return "{} ({} to {})".format(*map(percent, (metric.f1, *metric.interval))) if metric.interval else "-"


def gain(difference: Difference | None) -> str:
    if difference is None:
        return "-"
    return "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*(100 * share for share in (difference.f1, *difference.interval)))


def decimal(value: float | None) -> str:
    return "-" if value is None else f"{value:z.2f}"

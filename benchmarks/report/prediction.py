"""The tables of prediction, and of a whole `run`."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq

from benchmarks.report.comparison import beside
from benchmarks.report.lines import Line, Rows, finished, job_of, spread_of
from pvminer_fast.commands.plan_tables import figure
from pvminer_fast.planning.results import Result

_SAME_TASK = ("precision", "model", "workload", "messages")
_OURS, _HOSTS = ("ours", "ours without drafts"), ("host", "host without drafts")
# In bf16, two correct programs differ wherever the best two logits are close, as those of random weights often are.
_LEAST_AGREEMENT = {"fp32": 1.0, "bf16": 0.5}


def agreement(ours: Result, peer: Result) -> tuple[int, int]:
    """Greedy tokens that are equal, and that were compared. A reply counts up to its first difference."""
    replies = list(zip(ours.values["greedy"], peer.values["greedy"], strict=False))
    equal = sum(sum(takewhile(bool, map(eq, *pair))) for pair in replies)
    return equal, equal + sum(one != other for one, other in replies)


def _rate(row: Result) -> float:
    return float(row.values["messages"] / row.median)


def _task_of(row: Result) -> Line:
    return job_of(row) | {"Messages": f"{row.settings['messages']:,}"}


def _sides(row: Result, rows: Rows) -> dict[str, Result]:
    return {other.settings["side"]: other for other in beside(row, rows, _SAME_TASK)}


def against_peers(rows: Rows) -> Iterator[Line]:
    timed = finished(rows, "prediction")
    for peer in [row for row in timed if row.settings["side"] not in _OURS + _HOSTS]:
        ours, plain = map(_sides(peer, timed).get, _OURS)
        line = _task_of(peer) | {"Peer": peer.settings["side"], "Peer, messages/s": figure(_rate(peer))}
        if ours and plain:
            equal, compared = agreement(ours, peer)
            valid = equal >= _LEAST_AGREEMENT[peer.settings["precision"]] * compared
            for column, row in (("Speed", ours), ("Without drafts", plain)):
                line[column] = f"{figure(_rate(row) / _rate(peer))}x" if valid else "void"
            line["Equal tokens"] = f"{equal} of {compared}"
        notes = {
            f"first {peer.values['messages']:,} messages": peer.values["messages"] < peer.settings["messages"],
            "two runs": ours and ours.run != peer.run,
        }
        yield line | {
            "Spread": spread_of(peer),
            "Peer's settings": ", ".join(f"{name} {value}" for name, value in peer.values["best"].items()),
            "Basis": ", ".join([peer.basis, *filter(notes.get, notes)]),
        }


def our_prediction(rows: Rows) -> Iterator[Line]:
    timed = finished(rows, "prediction")
    for side, hosting in zip(_OURS, _HOSTS, strict=True):
        for row in [row for row in timed if row.matches(side=side)]:
            found, host = row.values, _sides(row, timed).get(hosting)
            yield _task_of(row) | {
                "Drafts": "yes" if side == _OURS[0] else "no",
                "Seconds": figure(row.median),
                "Spread": spread_of(row),
                "Messages/s": figure(_rate(row)),
                "Utilisation": f"{found['flops'] / row.median / found['matmul_rate']:.0%}",
                "Tokens a row a pass": figure(found["written"] / found["counts"]["rows"]),
                "Fed in vain": f"{found['counts']['fed'] / found['needed'] - 1:.1%}",
                "Host, ms a message": figure(1e3 / _rate(host)) if host else "",
            }


def whole_runs(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "run"):
        stages = row.values["stages"]
        totals = {stage: sum(parts.values()) for stage, parts in stages.items()}
        for stage, seconds in (
            totals | {"outside the stages": row.median - sum(totals.values()), "all": row.median}
        ).items():
            parts = stages.get(stage, {})
            yield _task_of(row) | {
                "Stage": stage,
                "Seconds": f"{seconds:,.1f}",
                "Share": f"{seconds / row.median:.0%}",
                "Parts, s": ", ".join(f"{part} {taken:,.1f}" for part, taken in parts.items() if len(parts) > 1),
            }

"""The table of other families against TRL."""

from collections.abc import Iterator

from benchmarks.report.comparison import Comparison, beside, pairs_per_second
from benchmarks.report.lines import Line, Rows, finished, job_of, spread_of
from pvminer_fast.commands.plan_tables import figure


def family_steps(rows: Rows) -> Iterator[Line]:
    timed = finished(rows, "family")
    for ours in (row for row in timed if row.matches(side="ours")):
        for peer in (row for row in beside(ours, timed, ("precision", "model", "workload")) if row is not ours):
            both = Comparison(ours, peer, ours.model_copy(update={"values": ours.values["first_step"]}))
            yield job_of(ours) | {
                "Ours, pairs/s": figure(pairs_per_second(ours)),
                "Spread": spread_of(ours),
                "TRL, pairs/s": figure(pairs_per_second(peer)),
                "TRL's spread": spread_of(peer),
                "Speed": f"{figure(both.speed_ratio)}x" if both.agrees else "void",
                "Differences": ", ".join(f"{each:.0e}" for each in both.differences or ()),
            }

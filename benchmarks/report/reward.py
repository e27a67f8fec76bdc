"""The table of steps that learn from samples."""

from collections.abc import Iterator

from benchmarks.report.comparison import beside
from benchmarks.report.lines import Line, Rows, finished, job_of, spread_of
from pvminer_fast.commands.plan_tables import figure


def reward_steps(rows: Rows) -> Iterator[Line]:
    timed = finished(rows, "reward")
    for ours in [row for row in timed if row.matches(side="ours")]:
        line = job_of(ours) | {
            "Our samples": ours.settings["samples"],
            "Ours, s": figure(ours.median),
            "Spread": spread_of(ours),
            "Sampling": f"{ours.values['sampling_seconds'] * ours.repeats / sum(ours.seconds):.0%}",
            "Tokens trained": f"{ours.values['tokens/computed']:,.0f}",
        }
        for peer in beside(ours, timed, ("precision", "model", "workload", "messages")):
            if peer.matches(side="trl"):
                least = min(peer.median, peer.values["tried"][0]["seconds"])
                line |= {
                    "TRL, s": figure(peer.median),
                    "Speed": f"{figure(peer.median / ours.median)}x",
                    "At least": f"{figure(least / ours.median)}x",
                    "TRL's settings": ", ".join(f"{name} {value}" for name, value in peer.values["best"].items()),
                    "Basis": "one run" if ours.run == peer.run else "two runs",
                }
        yield line

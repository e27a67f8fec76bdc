"""Whether validation data shows that one model is better than another."""

from collections.abc import Sequence

from scipy.special import stdtrit

from pvminer_fast.pipeline.comparison import Trial

RISK = 0.025  # of replacing a model by any of several that are no better: one side of a 95% interval


def margin(challenger: Trial, holder: Trial, tried: int) -> float:
    """The gain in merit above which its paired interval excludes zero, when so many challengers are tried.

    Few groups of messages understate their own spread, so the interval is Student's. So few that chance alone could put
    them all on one side can show no gain at all.
    """
    groups, risk = holder.groups, RISK / tried
    if 0.5**groups > risk:
        return 1.0
    error = (challenger.resampled_merit - holder.resampled_merit).std() * (groups / (groups - 1)) ** 0.5
    return min(1.0, float(stdtrit(groups - 1, 1 - risk) * error))


def best(trials: Sequence[Trial]) -> int:
    """The first with the highest merit."""
    return max(range(len(trials)), key=lambda at: trials[at].merit)


def winner(trials: Sequence[Trial]) -> int:
    """The first of them, unless the best is clearly better."""
    holder, at = trials[0], best(trials)
    return at if at and trials[at].merit > holder.merit + margin(trials[at], holder, len(trials) - 1) else 0

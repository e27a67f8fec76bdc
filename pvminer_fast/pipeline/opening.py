"""The report's first paragraphs, in plain words."""

from collections.abc import Iterator

from pvminer_fast.pipeline.overview import Overview
from pvminer_fast.pipeline.results import Results

WIDE = 0.05  # an interval that reaches further than this to a side leaves the score unsure
FEW_GROUPS = 30  # below this, resampling understates the doubt
MEANINGS = {
    "code": "Finds which Codes a message has",
    "sub_code": "Finds which Sub-codes a message has",
    "span": "Points at the right passage, roughly and whatever the label",
    "triple": "Gets the Code, the Sub-code and the exact words right together",
}
_STAGES = {
    "preference": "then trained further to prefer right answers to nearly right ones",
    "reward": "then trained further on its own answers, scored against the annotations",
}


def what_was_exported(results: Results, model: str, messages: int) -> str:
    said = f"The exported model is {model}, fine-tuned on {messages:,} annotated messages"
    if results.exported != "sft":
        return f"{said}, and {_STAGES[results.exported]}."
    return f"{said}." + " A second stage of training was tried, and was not clearly better." * bool(results.later)


def how_good(overview: Overview) -> Iterator[str]:
    test, exact = overview.test, overview.test.triple
    seen = f"{test.messages:,} messages that it had not seen"
    if overview.folds:
        seen = (
            f"all {test.messages:,} messages, each labelled by one of {len(overview.folds)} models that had not seen it"
        )
    yield f"{'The method' if overview.folds else 'The model'} was tested on {seen}."
    right, found = f"{exact.precision:.0%}", f"{exact.recall:.0%}"
    yield f"Of its labelled passages, {right} were exactly right. It found {found} of the annotated ones exactly."
    gains = {name: gain for name, gain in (test.against_baseline or {}).items() if gain}
    better = sum(gain.interval[0] > 0 for gain in gains.values())
    which = "every score" if better == len(gains) else f"{better} of the {len(gains)} scores" if better else "no score"
    yield f"It is clearly better than the trivial rule on {which}."


def doubts(overview: Overview) -> Iterator[str]:
    scores = [(metric.f1, metric.interval) for metric in overview.test.metrics.values() if metric.interval]
    reach = max(max(f1 - low, high - f1) for f1, (low, high) in scores if f1 is not None)
    remedy = "Annotate more messages" + (
        "." if overview.folds else ", or set split.folds to test on all that you have."
    )
    if overview.groups < FEW_GROUPS:
        yield (
            f"The test set is too small to tell how good the model is: it has {overview.groups} separate messages or "
            f"groups, and with so few even the ranges below are too narrow. {remedy}"
        )
    elif reach > WIDE:
        yield f"The test set is too small to tell closely: a score may be off by {100 * reach:.0f} points. {remedy}"

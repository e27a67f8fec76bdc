"""When two triples are the same, and which predicted Span answers which gold one."""

from collections.abc import Callable, Iterable, Sequence

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.spans import compose
from pvminer_fast.annotations.triples import Triple

MIN_JACCARD = 0.6


def comparable(triple: Triple, codebook: Codebook) -> Triple:
    """The triple with its accents stored one way: as the codebook does for labels, and composed in the Span."""
    code, sub_code = (
        known if compose(known) == compose(given) else given
        for given, known in zip(triple[:2], codebook.respell(triple)[:2], strict=True)
    )
    return Triple(code, sub_code, compose(triple.span))


def all_comparable(triples: Iterable[Triple], codebook: Codebook) -> tuple[Triple, ...]:
    return tuple(comparable(triple, codebook) for triple in triples)


def is_verbatim(span: str, message: Message) -> bool:
    """Whether the message holds the Span character for character, however either stores its accents."""
    return message.contains(span) or (bool(span.strip()) and compose(span) in compose(message.text or message.query))


def spans_overlap(gold: Triple, predicted: Triple) -> bool:
    """The paper's relaxed match: one set of lower-case words contains the other, or they mostly coincide."""
    first, second = set(gold.span.lower().split()), set(predicted.span.lower().split())
    if not first or not second:
        return False
    return first <= second or second <= first or len(first & second) / len(first | second) >= MIN_JACCARD


def match(
    gold: Sequence[Triple], predicted: Sequence[Triple], *rules: Callable[[Triple, Triple], bool]
) -> list[tuple[Triple, Triple]]:
    """Under each rule in turn, give each prediction still free the first free gold triple that the rule accepts."""
    free_gold, free_predicted, matches = list(gold), list(predicted), []
    for rule in rules:
        waiting, free_predicted = free_predicted, []
        for prediction in waiting:
            if partner := next((triple for triple in free_gold if rule(triple, prediction)), None):
                free_gold.remove(partner)
                matches.append((partner, prediction))
            else:
                free_predicted.append(prediction)
    return matches

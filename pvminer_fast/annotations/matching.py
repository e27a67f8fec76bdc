"""When two triples are the same, and which predicted Span answers which gold one."""

from collections.abc import Callable, Iterable, Sequence

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.spans import compose
from pvminer_fast.annotations.triples import Triple


def comparable(triple: Triple, codebook: Codebook) -> Triple:
    """The triple with its accents stored one way: as the codebook does for labels, and composed in the Span.

    A spreadsheet does not keep a Span's kind of line end, so that does not count either.
    """
    code, sub_code = (
        known if compose(known) == compose(given) else given
        for given, known in zip(triple[:2], codebook.respell(triple)[:2], strict=True)
    )
    return Triple(code, sub_code, _stored_one_way(triple.span))


def _stored_one_way(text: str) -> str:
    return compose(text).replace("\r\n", "\n")


def all_comparable(triples: Iterable[Triple], codebook: Codebook) -> tuple[Triple, ...]:
    return tuple(comparable(triple, codebook) for triple in triples)


def is_verbatim(span: str, message: Message) -> bool:
    """Whether the message holds the Span character for character, however either stores its accents."""
    return message.contains(span) or (
        bool(span.strip()) and _stored_one_way(span) in _stored_one_way(message.text or message.query)
    )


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

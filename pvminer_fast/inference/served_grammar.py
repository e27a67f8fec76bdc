"""A message's grammar as servers take it, and the check that a server kept to it."""

import json
from collections import defaultdict
from typing import Any

from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple, parse_output, serialise
from pvminer_fast.inference.grammar import Choices

_OPENING, _CLOSING, _END_OF_SPAN = '{"results": [', "]}", '"}'


def grammar_fields(choices: Choices) -> dict[str, Any]:
    """llama.cpp's server reads the first, and vLLM the second. Each ignores the other's."""
    return {"grammar": gbnf(choices), "structured_outputs": {"grammar": choices.grammar()}}


def gbnf(choices: Choices) -> str:
    """GBNF has no rule for a piece of a text, so `after-N` says what may follow the message's character N."""
    text = choices.text
    visible = {at for at, character in enumerate(text) if character > " " and not character.isspace()}
    first, last = f'" "? {_quote(_OPENING)}', _quote(_CLOSING)  # some chat templates teach that space
    if not (choices.labels and visible):
        return f"root ::= {first} {last}\n"
    spelt, end, places = [_quote(_quote(character)[1:-1]) for character in text], max(visible), defaultdict(list)
    for at in sorted(visible):
        places[spelt[at]].append(f"after-{at}")
    rules = {
        "root": [f'{first} (labels span (", " labels span)*)? {last}'],
        "labels": list(map(_quote, _heads(choices))),
        "span": [f"{character} ({' | '.join(after)})" for character, after in places.items()],
    }
    for at in range(min(visible), end + 1):
        rules[f"after-{at}"] = [_quote(_END_OF_SPAN)] if at in visible else []
        rules[f"after-{at}"] += [f"{spelt[at + 1]} after-{at + 1}"] if at < end else []
    return "".join(f"{name} ::= {' | '.join(ways)}\n" for name, ways in rules.items())


def kept_to(choices: Choices, reply: Reply) -> Reply | None:
    """The answer with each triple once, closed after the last; or None if the grammar does not allow the reply."""
    written, triples = reply.output.strip(), parse_output(reply.output).triples
    if not all(one[:2] in choices.labels and one.span.strip() and one.span in choices.text for one in triples):
        return None
    whole = serialise(triples)
    unclosed = whole.removesuffix(_CLOSING) + ", " * bool(triples)
    begun = whole.startswith(written) or any(
        (unclosed + head).startswith(written) or written.startswith(unclosed + head) for head in _heads(choices)
    )
    if not (begun if reply.cut_off else written == whole):
        return None
    return Reply(serialise(dict.fromkeys(triples)), reply.cut_off, reply.confidences)


def _heads(choices: Choices) -> list[str]:
    """Each way in which a triple can start, up to its Span."""
    return [_quote(Triple(*labels, "").as_json()).removesuffix(_END_OF_SPAN) for labels in choices.labels]


def _quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

"""A reply from a server's chat completion."""

import codecs
import json
import re
from contextlib import suppress
from typing import Any

from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple, parse_output
from pvminer_fast.errors import UserError

_REMEDIES = {
    401: "Set PVMINER_API_KEY.",
    403: "Set PVMINER_API_KEY.",
    404: "Check that the address ends in /v1 and that --model is the name that it serves.",
}
_TOO_LONG = re.compile(  # servers share no code for it
    rb"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long|max_new_tokens` must be <",
    re.IGNORECASE,
)


class Unanswered(UserError):
    """A failure of one message, which need not stop the others."""


class TooLong(Unanswered):
    pass


def read_response(status: int, body: bytes, failed: str) -> Reply | UserError:
    """`failed` opens any error. The body can quote the request, so no error quotes the body."""
    if status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(body)):
        remedy = "Shorten it, lower --max-new-tokens, or give --skip-too-long."
        return TooLong(f"{failed} status {status}, as the prompt is too long for the server. {remedy}")
    if status != 200:
        return UserError(f"{failed} status {status}. {_REMEDIES.get(status, 'See the server log.')}")
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        choice = json.loads(body)["choices"][0]
        output, reason = choice["message"].get("content"), choice.get("finish_reason")
        if output is None and reason not in ("length", "content_filter"):
            remedy = "If the server takes the answer for reasoning or a tool call, turn that parser off."
            return Unanswered(f"{failed} the reply's `content` is null. {remedy}")
        if isinstance(output, str | None) and reason not in ("abort", "error"):
            return Reply(output or "", reason not in ("stop", None), _confidences(output or "", choice))
    return UserError(f"{failed} the answer is not a finished chat completion. See the server log.")


def _confidences(output: str, choice: dict[str, Any]) -> dict[Triple, float]:
    """Of the triples that the server's tokens spell. It may give none, or more than the reply, such as its end."""
    from pvminer_fast.inference.confidence import confidences

    with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):
        tokens = choice["logprobs"]["content"]
        logprobs = [min(float(token["logprob"]), 0.0) for token in tokens]
        found = confidences(*_spell(tokens), logprobs)
        return {triple: found[triple] for triple in parse_output(output).triples if 0 <= found.get(triple, -1) <= 1}
    return {}


def _spell(tokens: list[dict[str, Any]]) -> tuple[str, list[tuple[int, int]]]:
    """The tokens' text and each one's character offsets. The tokens of a split character all cover it."""
    decoder, text, offsets = codecs.getincrementaldecoder("utf-8")("replace"), "", []
    for token in tokens:
        start = len(text)
        text += decoder.decode(bytes(token["bytes"]) if token.get("bytes") else token["token"].encode())
        offsets.append((start, len(text) + bool(decoder.getstate()[0])))
    return text, offsets

"""The key of a prediction: a digest of the model, its settings, the prompt and any constraints."""

import json

import xxhash

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.prompts import Prompter, with_system
from pvminer_fast.annotations.windows import is_document
from pvminer_fast.files.digests import digest
from pvminer_fast.inference.grammar import Choices

_CLOSING = '"}]]'  # what follows the user's turn in the JSON of [identity, chat]


class Keys:
    """Keys are stored, so their values must never change. What prompts start with is hashed once."""

    def __init__(self, identity: str, prompter: Prompter, *, constrained: bool) -> None:
        self._identity, self._prompter, self._constrained = identity, prompter, constrained
        self._after: dict[str, xxhash.xxh3_128] = {}  # the hash's state after each opening

    def of(self, message: Message) -> str:
        opening, rest = self._prompter.user_parts(message)
        if opening not in self._after:
            chat = with_system(({"role": "user", "content": opening},), self._prompter.system)
            self._after[opening] = xxhash.xxh3_128(json.dumps([self._identity, chat]).removesuffix(_CLOSING).encode())
        state = self._after[opening].copy()
        state.update((json.dumps(rest)[1:-1] + _CLOSING).encode())
        key, window = state.hexdigest(), self._prompter.window
        key = digest(key, window) if is_document(message, window) else key
        # A prompt need not show the constraints.
        return digest(key, Choices.of(message, self._prompter.codebook)) if self._constrained else key

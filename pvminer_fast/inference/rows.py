"""What the decoder is asked for, and the answers as they grow."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash
from llguidance import LLMatcher


@dataclass(eq=False)
class Row:
    """One answer."""

    limit: int  # on its tokens, the end-of-turn token included
    stops: Container[int] = ()
    noise: np.ndarray | None = None  # to sample: a number from [0, 1) for each place in the answer
    matcher: LLMatcher | None = None  # to constrain: where its grammar stands
    vocabulary: int = 0  # that the matcher knows
    answer: list[int] = field(default_factory=list)  # without the end-of-turn token
    logprobs: list[float] = field(default_factory=list)  # of `answer`
    stopped: bool = False  # at its own end, not by the limit
    stop: int | None = None  # the token at which it stopped

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.answer) >= self.limit

    def accept(self, token: int, logprob: float) -> None:
        """Take the model's next token. A subclass may add further ones."""
        if token in self.stops:
            self.stopped, self.stop = True, token
        else:
            self.answer.append(token)
            self.logprobs.append(logprob)

    def verify(self, draft: Sequence[int], tokens: Sequence[int], logprobs: Sequence[float]) -> int:
        """Take the model's choices for as long as they agree with the draft, and one more. Return how many agreed.

        `tokens[i]` is its choice after `draft[:i]`, so it is the one that it would have made without a draft.
        """
        answer, start = self.answer, len(self.answer)
        for agreed, drafted in enumerate([*draft, None]):
            if len(answer) == start + agreed:
                self.accept(tokens[agreed], logprobs[agreed])
            if self.finished or answer[start + agreed] != drafted:
                break
        return agreed


@dataclass(eq=False)
class Request:
    """A prompt, and one answer to it or several samples."""

    index: int  # the caller's own
    instruction: np.ndarray  # computed once for all requests under way that have it
    rest: np.ndarray  # at least one token
    rows: list[Row]


def noise(seed: int, prompt: Sequence[np.ndarray], samples: int | None, length: int) -> list[np.ndarray | None]:
    """For each sample of the prompt, which is given in parts. It depends on nothing else, such as the batch."""
    if samples is None:
        return [None]
    key = xxhash.xxh3_64_intdigest(np.concatenate(prompt, dtype=np.int32).tobytes())
    return [np.random.default_rng([seed, key, sample]).random(length, np.float32) for sample in range(samples)]

"""Greedy decoding in a batch that finished rows leave and waiting rows join."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pvminer_fast.inference.attention import NAME, Memory, Step

_SCORES_PER_HEAD = 1 << 22  # bounds the attention scores of one forward pass
_TOKENS_PER_ROW = 2048  # with longer prompts than this, the batch holds fewer rows


@dataclass
class Row:
    """One prompt's continuation."""

    index: int
    pending: list[int]  # tokens that the model has yet to see: at first, the prompt after the instruction
    limit: int  # on `answer`, the end-of-turn token included
    held: int = 0  # tokens that the model has seen, after the instruction
    answer: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of `answer`
    stopped: bool = False  # at its own end, not by the limit; `answer` leaves out the end-of-turn token

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.answer) >= self.limit

    def extend(self, tokens: Sequence[int], logprob: float = 0.0) -> None:
        self.answer += tokens
        self.pending += tokens
        self.logprobs += [logprob] * len(tokens)


def best_of(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's argmax, and its log-prob in fp32."""
    top, places = logits.max(-1, keepdim=True)
    return places[:, 0], -logits.float().sub(top).exp_().sum(-1).log()


class Decoder:
    """Takes the argmax at every step, whatever the model's generation config says."""

    def __init__(self, model: Any, stop_ids: Collection[int], batch_size: int) -> None:
        model.set_attn_implementation(NAME)
        self._body, self._head = model.get_decoder(), model.get_output_embeddings()
        self._device = model.get_input_embeddings().weight.device
        self._stop_ids, self._batch_size = stop_ids, batch_size
        self._instruction: list[int] = []
        self._memory = Memory()

    @torch.inference_mode()
    def decode(self, instruction: list[int], rows: Iterable[Row]) -> Iterator[Row]:
        """Yield each row as it finishes. The longest go first, so that a lack of memory shows at once."""
        waiting = deque(sorted(rows, key=lambda row: -len(row.pending)))
        if instruction != self._instruction:
            self._instruction, self._memory = instruction, Memory()
            if instruction:
                self._forward(instruction, torch.arange(len(instruction)), self._memory)
        while waiting:
            # Buffers are as wide as their longest row, so very long prompts get a smaller batch of their own.
            size = self._size_for(waiting[0])
            alike = deque(row for row in waiting if self._size_for(row) == size)
            waiting = deque(row for row in waiting if self._size_for(row) != size)
            self._memory.clear_rows(min(size, len(alike)))
            yield from self._run(alike)

    def _size_for(self, row: Row) -> int:
        return max(1, self._batch_size >> (len(row.pending) // _TOKENS_PER_ROW).bit_length())

    def _run(self, waiting: deque[Row]) -> Iterator[Row]:
        memory = self._memory
        batch: list[Row] = []
        while batch or waiting:
            first = 0
            # Prompts are read in waves, in a pass of their own, so that rows with one new token need no padding.
            if waiting and 4 * len(batch) <= 3 * memory.rows:
                first = len(batch)
                batch += (waiting.popleft() for _ in range(min(len(waiting), memory.rows - first)))
                self._begin(batch[first:])
            self._advance(batch[first:], first)
            for slot in reversed(range(len(batch))):
                if batch[slot].finished:
                    yield batch[slot]
                    last = batch.pop()
                    if slot < len(batch):
                        batch[slot] = last
                        memory.move(len(batch), slot, last.held)
            if not waiting:
                memory.rows = len(batch)  # the buffers grow for these alone

    def _advance(self, rows: list[Row], first: int) -> None:
        """Feed each row its pending tokens, in pieces of bounded size, and choose its next token."""
        start = len(self._instruction)
        width = start + max(row.held + len(row.pending) for row in rows)
        piece = max(1, _SCORES_PER_HEAD // (width * len(rows)))
        # Every row ends in the last piece; one with fewer tokens sits out the first pieces.
        for kept in reversed(range(0, max(len(row.pending) for row in rows), piece)):
            new = [max(0, len(row.pending) - kept) for row in rows]
            step = Step(self._memory, first, [row.held for row in rows], new)
            tokens = [token for row, count in zip(rows, new, strict=True) for token in row.pending[:count]]
            states = self._forward(tokens, start + step.places, step)
            for row, count in zip(rows, new, strict=True):
                row.held, row.pending = row.held + count, row.pending[count:]
        self._choose(rows, states[step.last])

    def _begin(self, rows: list[Row]) -> None:
        """Called when rows join the batch."""

    def _choose(self, rows: list[Row], states: torch.Tensor) -> None:
        tokens, logprobs = best_of(self._head(states))
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.stopped = token in self._stop_ids
            if not row.stopped:
                row.extend([token], logprob)

    def _forward(self, tokens: Sequence[int], positions: torch.Tensor, step: Step | Memory) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._device)
        output = self._body(input_ids=ids, position_ids=positions[None].to(self._device), use_cache=False, step=step)
        return output.last_hidden_state[0]

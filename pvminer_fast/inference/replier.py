"""A loaded model that answers messages."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.models.source import ModelSource

if TYPE_CHECKING:
    from pvminer_fast.batching.tokens import PromptIds

log = logging.getLogger(__name__)
_CHUNK = 2048  # messages whose whole prompts are in memory at once


class Replier:
    """Holds one base model, on `device` or else wherever it fits. A prompt that fills the context is an error, or with
    `skip_too_long` gets an empty, cut-off reply."""

    def __init__(self, settings: PredictConfig, *, skip_too_long: bool = False, device: str | None = None) -> None:
        self.settings, self._skip_too_long = settings, skip_too_long

    def close(self) -> None:
        """Give the model's memory back."""

    def replies(
        self, source: ModelSource, stream: Iterable[Message], prompter: Prompter
    ) -> Iterator[tuple[int, Reply]]:
        import torch

        from pvminer_fast.batching.tokens import ChatTokenizer
        from pvminer_fast.inference.confidence import confidences, spell
        from pvminer_fast.inference.constrained import ConstrainedDecoder, Grammars
        from pvminer_fast.inference.decoding import Decoder, Row
        from pvminer_fast.models.merging import load_merged

        settings, messages, self._source = self.settings, list(stream), source
        chat = ChatTokenizer(source)
        for message in messages:
            if marker := chat.marker_in(message.query):
                raise UserError(
                    f"{message.place}: `query` holds `{marker}`, a marker of the chat template. Give plain text."
                )
        grammars = Grammars(chat, prompter.codebook) if settings.constrained else None
        chunks = (map(prompter.chat, messages[start : start + _CHUNK]) for start in range(0, len(messages), _CHUNK))
        prompts = [prompt for chunk in chunks for prompt in chat.prompt_ids(chunk)]
        room = self._room(prompts, messages)
        by_instruction: dict[bytes, list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            if room[index] > 0:
                by_instruction[prompt.instruction.tobytes()].append(index)
            else:
                yield index, Reply(serialise(()) if settings.constrained else "", cut_off=True)
        try:
            model, size = (
                load_merged(source, settings.precision),
                64 if settings.batch_size == "auto" else settings.batch_size,
            )
            decoder = (
                ConstrainedDecoder(model, grammars, messages, size) if grammars else Decoder(model, chat.stop_ids, size)
            )
            for group in by_instruction.values():
                rows = (Row(at, prompts[at].rest.tolist(), min(room[at], settings.max_new_tokens)) for at in group)
                for row in decoder.decode(prompts[group[0]].instruction.tolist(), rows):
                    found = confidences(*spell(chat.tokenizer.backend_tokenizer, row.answer), row.logprobs)
                    if grammars:
                        yield row.index, grammars.reply(messages[row.index], found, cut_off=not row.stopped)
                    else:
                        text = chat.tokenizer.decode(row.answer, clean_up_tokenization_spaces=False)
                        yield row.index, Reply(text, not row.stopped, found)
        except torch.OutOfMemoryError:
            raise UserError("Out of GPU memory. Lower the batch size; the same command then continues.") from None

    def _room(self, prompts: Sequence["PromptIds"], messages: Sequence[Message]) -> list[int]:
        """Tokens that the context leaves for each reply. A sliding window counts as the context."""
        context = self._source.context_length
        room = [context - len(prompt.instruction) - len(prompt.rest) for prompt in prompts]
        if full := [message.place for message, left in zip(messages, room, strict=True) if left <= 0]:
            problem = f"{len(full)} prompt(s) fill the model's {context:,} tokens, the first being {full[0]}"
            if not self._skip_too_long:
                raise UserError(f"{problem}. Shorten them, or give --skip-too-long.")
            log.warning("%s. Their replies are empty and count as cut off.", problem)
        return room

"""From messages to the decoder's requests, and from those back to replies."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, islice

from pvminer_fast.annotations.example import Example
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import Triple, serialise
from pvminer_fast.batching.remembered import tokenizer_once
from pvminer_fast.batching.tokens import PromptIds
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.files.memo import once
from pvminer_fast.inference.confidence import Speller, confidences
from pvminer_fast.inference.constrained import ConstrainedRow, Grammars
from pvminer_fast.inference.drafts import Drafter
from pvminer_fast.inference.rows import Request, Row, noise
from pvminer_fast.inference.votes import vote
from pvminer_fast.models.chat import QUESTION, TemplateRefusal
from pvminer_fast.models.record import vote_rule
from pvminer_fast.models.source import ModelSource

log = logging.getLogger(__name__)
_CHUNK = 256  # messages that are tokenised together
_SPANS = ("a", "a b", "a b c d", "a b c d e f g h i j k l")  # of the answers that drafts start from
_MOST_LABELS = 500  # that they show


class Exchange:
    """A prompt that fills the model's context is an error; with `skip_too_long` it gets an empty, cut-off reply."""

    def __init__(
        self, source: ModelSource, prompter: Prompter, settings: PredictConfig, *, skip_too_long: bool
    ) -> None:
        self._chat, self._prompter, self._settings = tokenizer_once(source), prompter, settings
        self._skip_too_long, self._context = skip_too_long, source.context_length
        self._stops, self._spell = frozenset(self._chat.stop_ids), Speller(self._chat.tokenizer.backend_tokenizer)
        self._grammars = Grammars(self._chat, prompter.codebook) if settings.constrained else None
        self._rule = vote_rule(settings.vote, source.record)
        self._under_way: dict[int, Message] = {}

    def requests(self, messages: Iterable[Message]) -> Iterator[Request]:
        """The first chunk is checked now, and the others when they are reached."""
        numbered = enumerate(messages)
        chunks = map(self._tokenise, iter(lambda: list(islice(numbered, _CHUNK)), []))
        return (self._request(*one) for one in chain(next(chunks, ()), chain.from_iterable(chunks)))

    def _tokenise(self, chunk: list[tuple[int, Message]]) -> list[tuple[int, Message, PromptIds, int]]:
        """With the tokens that the context leaves for each reply. A sliding window counts as the context."""
        for _, message in chunk:
            if marker := self._chat.marker_in(message.query):
                raise UserError(f"{message.place}: `query` holds `{marker}`, a marker of the chat template. Remove it.")
        prompts = self._chat.prompt_ids(self._prompter.chat(message) for _, message in chunk)
        found = [(*one, ids, self._context - sum(map(len, ids))) for one, ids in zip(chunk, prompts, strict=True)]
        if full := [message.place for _, message, _, room in found if room <= 0]:
            problem = f"{len(full)} prompt(s) fill the model's {self._context:,} tokens, the first being {full[0]}"
            if not self._skip_too_long:
                raise UserError(f"{problem}. Shorten them, or give --skip-too-long.")
            log.warning("%s. Their replies are empty and count as cut off.", problem)
        return found

    def _request(self, index: int, message: Message, prompt: PromptIds, room: int) -> Request:
        settings, self._under_way[index] = self._settings, message
        limit = max(0, min(room, settings.max_new_tokens))
        rows = [
            ConstrainedRow(self._grammars, message, limit, own) if self._grammars else Row(limit, self._stops, own)
            for own in noise(settings.seed, prompt, settings.samples, limit)
        ]
        return Request(index, *prompt, rows)

    def reply(self, request: Request) -> Reply:
        message, replies = self._under_way.pop(request.index), []
        for row in request.rows:
            found = confidences(*self._spell(row.answer), row.logprobs)
            if self._grammars:
                replies.append(self._grammars.reply(message, found, cut_off=not row.stopped))
            else:
                text = self._chat.tokenizer.decode(row.answer, clean_up_tokenization_spaces=False)
                replies.append(Reply(text, not row.stopped, found))
        return vote(replies, self._prompter.codebook, self._rule) if self._settings.samples else replies[0]

    def drafter(self) -> Drafter:
        """Within a run, each adapter starts with what was learnt from the replies of those before it."""
        return once(("drafter", self._chat, self._prompter.codebook.model_dump_json()), self._new_drafter)

    def _new_drafter(self) -> Drafter:
        """From made-up answers that have each label at the start, in the middle and at the end."""
        book, spans = self._prompter.codebook, cycle(_SPANS)
        labels = [(code, sub_code) for code in book.codes for sub_code in book.sub_codes_of(code)][:_MOST_LABELS]
        orders = ([labels[(first + step) % len(labels)] for step in range(3)] for first in range(max(3, len(labels))))
        answers = (serialise(Triple(*label, next(spans)) for label in order) for order in orders)
        try:
            examples = self._chat.tokenize([Example("", (QUESTION,), answer) for answer in answers])
        except TemplateRefusal:  # a label that looks like one of the template's markers
            examples = []
        return Drafter((example.answers[0] for example in examples), self._chat.pieces)

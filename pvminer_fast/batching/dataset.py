"""A file's examples, tokenised and checked against the model and the objective."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pvminer_fast.annotations.example import Example, content_of
from pvminer_fast.annotations.examples import MessageFile, PairFile, counted, read_examples
from pvminer_fast.batching.remembered import tokenize_once
from pvminer_fast.batching.tokens import Answer, ChatTokenizer, TokenizedExample
from pvminer_fast.config import Config
from pvminer_fast.errors import UserError
from pvminer_fast.files.memo import once
from pvminer_fast.models.chat import TemplateRefusal
from pvminer_fast.models.peft_files import rank_and_alpha
from pvminer_fast.models.source import ModelSource, short_rope_length
from pvminer_fast.models.support import check_supported

log = logging.getLogger(__name__)
CHUNK, CHUNK_CHARACTERS = 512, 4 << 20  # the examples whose whole prompts are in memory at once, and their size


def training_tokenizer(config: Config, train: MessageFile | PairFile) -> ChatTokenizer:
    """For the config's model, if that is supported. Its template leaves room for reasoning if `train` has some."""
    source = ModelSource.resolve(config.model, config.base_model, config.quantize)
    if source.in_nf4:
        config.check_nf4()
    check_supported(source)
    rank_and_alpha(config.lora, source.adapter_config)
    return once(("tokenizer", source.base, source.adapter, train.thinks), partial(ChatTokenizer, source, train.thinks))


def load_examples(path: Path, config: Config, tokenizer: ChatTokenizer) -> list[TokenizedExample]:
    return prepare_examples(read_examples(path, config), config, tokenizer, str(path))


def prepare_examples(
    examples: Iterable[Example], config: Config, tokenizer: ChatTokenizer, origin: str = "examples"
) -> list[TokenizedExample]:
    """`origin` names the examples in messages."""
    objective, limit = config.objective, token_limit(config, tokenizer.source)
    stream = (example if objective.uses_pairs else replace(example, rejected=()) for example in examples)
    try:
        tokenized = [example for chunk in _chunks(stream) for example in tokenize_once(tokenizer, chunk)]
    except TemplateRefusal as refusal:
        raise UserError(f"{origin}, {refusal}") from None

    if too_long := [example for example in tokenized if example.length > limit]:
        longest = max(example.length for example in too_long)
        problem = f"{origin}: {_name(too_long)} over {limit} tokens (the longest has {longest})"
        if config.data.too_long == "refuse":
            raise UserError(f"{problem}. Shorten them, raise `data.max_tokens`, or set `data.too_long: drop`.")
        log.warning("%s: dropped.", problem)
        tokenized = [example for example in tokenized if example.length <= limit]
    if objective.uses_pairs:
        if equal := [
            example.id for example in tokenized for answer in example.answers[1:] if _is_chosen(answer, example)
        ]:
            log.warning("%s: %s of two equal answers: dropped.", origin, counted(equal, "pair"))
            tokenized = list(map(_without_equal_pairs, tokenized))
        if unpaired := [example for example in tokenized if len(example.answers) == 1]:
            log.warning("%s: %s without a rejected answer: left out.", origin, _name(unpaired))
            tokenized = [example for example in tokenized if len(example.answers) > 1]
        if not objective.weights.scaffold and (plain := list(filter(_has_pair_without_roles, tokenized))):
            raise UserError(
                f"{origin}: {_name(plain)} with a pair that has no Code, Sub-code or Span, so no token has weight. "
                "For ordinary preferences set `objective.name: dpo`, or `objective.weights.scaffold: 1`."
            )
    if not tokenized:
        raise UserError(f"{origin}: no example is left to train on.")
    return tokenized


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, characters = [], 0
    for example in examples:
        chunk.append(example)
        characters += sum(len(content_of(turn)) for turn in example.prompt)
        if len(chunk) == CHUNK or characters > CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def token_limit(config: Config, source: ModelSource) -> int:
    wanted, most = config.data.max_tokens, short_rope_length(source.config)
    if wanted == "auto":
        return source.context_length
    if most and wanted > most:
        raise UserError(f"data.max_tokens: the model's LongRoPE is supported only within {most} tokens. Lower it.")
    return wanted


def _is_chosen(answer: Answer, example: TokenizedExample) -> bool:
    return answer.ids.tobytes() == example.answers[0].ids.tobytes()


def _without_equal_pairs(example: TokenizedExample) -> TokenizedExample:
    chosen, *rejected = example.answers
    return replace(example, answers=(chosen, *(answer for answer in rejected if not _is_chosen(answer, example))))


def _has_pair_without_roles(example: TokenizedExample) -> bool:
    chosen, *rejected = example.answers
    return not chosen.roles.any() and not all(answer.roles.any() for answer in rejected)


def _name(examples: Sequence[TokenizedExample]) -> str:
    return counted([example.id for example in examples], "example")

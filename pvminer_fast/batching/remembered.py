"""Token ids that the stages of a run share. They stay in memory, as they are as private as the text."""

from collections.abc import Sequence
from copy import copy
from functools import partial

from pvminer_fast.annotations.example import Example
from pvminer_fast.batching.tokens import Answer, ChatTokenizer, PromptIds, TokenizedExample
from pvminer_fast.files.digests import digest
from pvminer_fast.files.memo import is_remembering, once
from pvminer_fast.models.chat import QUESTION


def tokenize_once(tokenizer: ChatTokenizer, examples: Sequence[Example]) -> list[TokenizedExample]:
    """As `tokenizer.tokenize`. Within a run, equal tokenizers share their work, as a base's and its adapter's do."""
    if not is_remembering():
        return tokenizer.tokenize(examples)
    contents = once(("contents", tokenizer), partial(_contents, tokenizer))
    return once(("tokens", contents), _Tokens).of(tokenizer, examples)


def _contents(chat: ChatTokenizer) -> str:
    tokenizer = chat.tokenizer
    return digest(tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)


class _Tokens:
    def __init__(self) -> None:
        self._prompts: dict[str, PromptIds] = {}
        self._answers: dict[str, tuple[Answer, frozenset[str]]] = {}  # with its Codes

    def of(self, tokenizer: ChatTokenizer, examples: Sequence[Example]) -> list[TokenizedExample]:
        prompts = [digest(example.prompt, example.tools) for example in examples]
        answers = [{digest(one): one for one in (example.chosen, *example.rejected)} for example in examples]
        new = {
            key: Example(example.id, example.prompt, example.chosen, tools=example.tools)
            for key, example in zip(prompts, examples, strict=True)
            if key not in self._prompts
        }
        for (key, example), found in zip(new.items(), self._tokenize(tokenizer, new), strict=True):
            self._prompts[key] = PromptIds(found.instruction, found.rest)
            self._answers[digest(example.chosen)] = found.answers[0], found.codes
        new = {  # an answer's ids do not depend on its prompt
            key: Example(example.id, (QUESTION,), answer, tools=example.tools)
            for example, own in zip(examples, answers, strict=True)
            for key, answer in own.items()
            if key not in self._answers
        }
        aside = copy(tokenizer)  # the original keeps the instruction that it has tokenised
        for key, found in zip(new, self._tokenize(aside, new), strict=True):
            self._answers[key] = found.answers[0], found.codes
        return [self._join(example, self._prompts[key]) for example, key in zip(examples, prompts, strict=True)]

    @staticmethod
    def _tokenize(tokenizer: ChatTokenizer, new: dict[str, Example]) -> list[TokenizedExample]:
        return tokenizer.tokenize(list(new.values())) if new else []

    def _join(self, example: Example, prompt: PromptIds) -> TokenizedExample:
        answers, codes = zip(*(self._answers[digest(one)] for one in (example.chosen, *example.rejected)), strict=True)
        return TokenizedExample(example.id, *prompt, answers, codes[0])

"""Token ids that the stages of a run share. They stay in memory, as they are as private as the text."""

from collections.abc import Sequence
from copy import copy
from functools import partial

from pvminer_fast.annotations.example import AnswerTurn, Example
from pvminer_fast.batching.tokens import Answer, ChatTokenizer, PromptIds, TokenizedExample
from pvminer_fast.files.digests import digest, file_digest
from pvminer_fast.files.memo import is_remembering, once
from pvminer_fast.models.chat import QUESTION
from pvminer_fast.models.source import ModelSource

_FILES = ("tokenizer*", "chat_template*", "*_tokens*", "vocab*", "merges*")


def tokenizer_once(source: ModelSource) -> ChatTokenizer:
    """For using a model. Within a run, adapters share one, as each holds a copy of the same files."""
    folder = source.tokenizer_folder
    files = [(path.name, file_digest(path)) for name in _FILES for path in sorted(folder.glob(name)) if path.is_file()]
    return once(("using", source.base, source.is_tuned, bool(source.record), *files), partial(ChatTokenizer, source))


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
        self._answers: dict[str, Answer] = {}
        self._codes: dict[str, frozenset[str]] = {}  # of the answers that have been chosen ones

    def of(self, tokenizer: ChatTokenizer, examples: Sequence[Example]) -> list[TokenizedExample]:
        prompts = [digest(example.prompt, example.tools) for example in examples]
        new = {key: example for key, example in zip(prompts, examples, strict=True) if key not in self._prompts}
        for key, found in zip(new, self._learn(tokenizer, list(new.values())), strict=True):
            self._prompts[key] = PromptIds(found.instruction, found.rest)
        # An answer's ids do not depend on its prompt. A copy is used so that the original keeps its instruction.
        self._learn(copy(tokenizer), [lacking for example in examples if (lacking := self._lacking(example))])
        return [self._join(example, self._prompts[key]) for example, key in zip(examples, prompts, strict=True)]

    def _lacking(self, example: Example) -> Example | None:
        """Its new answers, after a short prompt."""
        answers = [example.chosen] * (_key(example.chosen) not in self._codes)
        answers += [answer for answer in example.rejected if _key(answer) not in self._answers]
        return Example(example.id, (QUESTION,), answers[0], tuple(answers[1:])) if answers else None

    def _learn(self, tokenizer: ChatTokenizer, examples: list[Example]) -> list[TokenizedExample]:
        tokenized = tokenizer.tokenize(examples) if examples else []
        for example, found in zip(examples, tokenized, strict=True):
            self._answers.update(zip(map(_key, (example.chosen, *example.rejected)), found.answers, strict=True))
            self._codes[_key(example.chosen)] = found.codes
        return tokenized

    def _join(self, example: Example, prompt: PromptIds) -> TokenizedExample:
        answers = tuple(self._answers[_key(answer)] for answer in (example.chosen, *example.rejected))
        return TokenizedExample(example.id, *prompt, answers, self._codes[_key(example.chosen)])


def _key(answer: AnswerTurn) -> str:
    return answer if isinstance(answer, str) else digest(answer)

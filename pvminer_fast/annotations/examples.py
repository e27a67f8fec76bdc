"""The trainer's examples, from ready-made pairs or from annotated messages."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from pvminer_fast.annotations.blocks import Blocks, in_blocks
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.conversations import read_conversation
from pvminer_fast.annotations.example import AnswerTurn, Example, has_reasoning
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.pairs import PairBuilder
from pvminer_fast.annotations.prompt_record import PromptRecord
from pvminer_fast.annotations.prompts import Prompter, with_system
from pvminer_fast.annotations.sources import Split
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.annotations.windows import in_windows
from pvminer_fast.config import Config

log = logging.getLogger(__name__)


class MessageFile:
    """Each prompt is rendered only when it is asked for."""

    thinks = False

    def __init__(self, split: Split, config: Config) -> None:
        self._config, self._prompter = config, prompter_for(config)
        self.messages: list[Message] = split.messages(self._prompter.codebook, self._prompter.context)

    def __iter__(self) -> Iterator[Example]:
        config, prompter = self._config, self._prompter
        kinds = config.pairs.kinds if config.objective.uses_pairs else ()
        builder = PairBuilder(prompter.codebook, kinds=kinds, seed=config.seed)
        for message in in_windows(self.messages, prompter.window):
            rejected = tuple(builder.rejected(message).values())
            yield Example(message.place, prompter.chat(message), serialise(message.triples), rejected)

    def prompt(self, earlier: PromptRecord | None) -> PromptRecord:
        record = PromptRecord.of_messages(self._prompter, self.messages)
        return record.model_copy(update={"columns": self._config.data.columns})


@dataclass(slots=True)
class _Answers:
    id: str
    chosen: AnswerTurn
    rejected: list[AnswerTurn] = field(default_factory=list)


class PairFile:
    """Rows with the same prompt and chosen answer form one example. A long instruction is held once."""

    def __init__(self, rows: Iterable[Row], config: Config) -> None:
        self._config, self.thinks = config, False  # whether some answer has reasoning
        # By each turn's content and other fields, the tools and the chosen answer.
        self._examples: dict[tuple[tuple[tuple[Blocks | None, Blocks], ...], Blocks, str], _Answers] = {}
        blank = []
        for row in rows:
            prompt, chosen, rejected, tools = read_conversation(row, with_rejected=config.objective.uses_pairs)
            name = row.name("id") or f"row {row.number}"
            if not chosen or rejected == "":
                blank.append(name)
                continue
            held = tuple(
                (turn["content"] and in_blocks(turn["content"]), _held(turn | {"content": ""})) for turn in prompt
            )
            key = held, _held(tools), chosen if isinstance(chosen, str) else json.dumps(chosen)
            answers = self._examples.setdefault(key, _Answers(name, chosen))
            answers.rejected += [rejected] if rejected else []
            self.thinks = self.thinks or has_reasoning(chosen) or has_reasoning(rejected or "")
        if blank:
            log.warning("%s: %s with an empty answer: dropped.", row.path, counted(blank, "row"))

    def __iter__(self) -> Iterator[Example]:
        for (held, tools, _), answers in self._examples.items():
            turns = (json.loads("".join(rest)) | {"content": content and "".join(content)} for content, rest in held)
            prompt = with_system(tuple(turns), self._config.data.system)
            yield Example(
                answers.id, prompt, answers.chosen, tuple(answers.rejected), tuple(json.loads("".join(tools)))
            )

    def prompt(self, earlier: PromptRecord | None) -> PromptRecord:
        """`earlier` is the prompt of the model that is trained further."""
        return PromptRecord.of_pairs(prompter_for(self._config), self, earlier)


def _held(value: object) -> Blocks:
    return in_blocks(json.dumps(value))


def counted(names: list[str], noun: str) -> str:
    """Such as "2 rows (m1, m7)"."""
    return f"{len(names)} {noun}{'s' * (len(names) > 1)} ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"


def prompter_for(config: Config) -> Prompter:
    data = config.data
    return Prompter(Codebook.load(data.codebook), data.template, data.system, window=data.window)


def read_examples(
    path: Path | None, config: Config, name: str = "train", *, grouped: bool = False
) -> MessageFile | PairFile:
    """Of this file, or else of the config's split with that name. Every row is checked now."""
    changes = ({name: path} if path else {}) | ({} if grouped else {"group_by": None})
    split = Split(config.data.model_copy(update=changes), name)
    return PairFile(chain(*split.files), config) if split.holds_pairs else MessageFile(split, config)

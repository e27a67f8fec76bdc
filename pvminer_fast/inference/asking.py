"""Asking a predictor once for each distinct prompt of a stream of messages."""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple, Protocol

from tqdm import tqdm

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply, document_reply, prediction_row
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.spans import Place
from pvminer_fast.annotations.windows import is_document, windows
from pvminer_fast.config.pipeline import VoteRule
from pvminer_fast.errors import UserError
from pvminer_fast.inference.endpoint import Endpoint
from pvminer_fast.inference.keys import Keys
from pvminer_fast.inference.local import LocalModel


class Predictor(Protocol):
    @property
    def rule(self) -> VoteRule:
        """Of its votes. It is no part of `identity`, as stored samples can be voted on again."""

    def identity(self) -> str:
        """Text that changes whenever the replies to the same prompts, under the same constraints, might."""

    def replies(self, messages: Iterable[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        """Each message's index and reply, in any order. Messages are drawn as they are needed."""


class Entry(NamedTuple):
    position: int
    key: str
    message: Message

    def row(self, reply: Reply, prompter: Prompter) -> dict[str, Any]:
        return prediction_row(self.message, reply, prompter.codebook) | {"key": self.key}


def check_prompt(predictor: Predictor, messages: Sequence[Message], prompter: Prompter) -> None:
    if isinstance(predictor, LocalModel):
        predictor.check(prompter, messages)


def keys_for(predictor: Predictor, prompter: Prompter) -> Keys:
    constrained = isinstance(predictor, LocalModel | Endpoint) and predictor.constrained
    return Keys(predictor.identity(), prompter, constrained=constrained)


def count_waiting(entries: Iterable[Entry], done: Container[str]) -> int:
    return len({entry.key for entry in entries if entry.message.wording and entry.key not in done})


def ask(
    predictor: Predictor, entries: Iterable[Entry], prompter: Prompter, done: Container[str], total: int | None
) -> Iterator[tuple[Entry, Reply]]:
    """Ask once for each prompt that is not `done`, where the caller puts each reply.

    A bad row ends the input, and is raised when the replies under way have come.
    """
    asked: dict[int, Entry] = {}
    under_way: set[str] = set()
    refusals: list[UserError] = []

    def waiting() -> Iterator[Message]:
        indices = count()
        try:
            for entry in entries:
                if entry.key not in under_way and entry.key not in done and entry.message.wording:
                    under_way.add(entry.key)
                    asked[next(indices)] = entry
                    yield entry.message
        except UserError as error:
            refusals.append(error)

    messages = waiting()
    if first := list(islice(messages, 1)):
        answer = partial(_by_window, predictor) if prompter.window else predictor.replies
        replies = answer(chain(first, messages), prompter)
        for index, reply in tqdm(replies, "predict", total, unit="message", mininterval=1):
            yield asked[index], reply
            under_way.remove(asked.pop(index).key)
    if refusals:
        raise UserError(f"{refusals[0]} The replies so far are kept, and the same command then continues.")


def _by_window(predictor: Predictor, messages: Iterable[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
    """As `predictor.replies`, but a long document is asked in windows, and answered when all of them are."""
    asked: dict[int, tuple[int, Place]] = {}
    documents: dict[
        int, tuple[str, int, list[tuple[Place, Reply]]]
    ] = {}  # the text, and its windows: how many, and those done

    def parts() -> Iterator[Message]:
        numbers = count()
        for index, message in enumerate(messages):
            own = list(windows(message, prompter.window))
            if is_document(message, prompter.window):
                documents[index] = message.text, len(own), []
            for place, window in own:
                asked[next(numbers)] = index, place
                yield window

    for number, reply in predictor.replies(parts(), prompter):
        index, place = asked.pop(number)
        if index not in documents:
            yield index, reply
            continue
        text, size, done = documents[index]
        done.append((place, reply))
        if len(done) == size:
            del documents[index]
            yield index, document_reply(text, sorted(done, key=lambda each: each[0]))

"""What is in a config's data, and what is amiss with it. No weights are loaded."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import median_low
from typing import Self

from pydantic import BaseModel

from pvminer_fast.annotations.agreement import Agreement
from pvminer_fast.annotations.blocks import in_blocks
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.example import Example, content_of
from pvminer_fast.annotations.examples import MessageFile, read_examples
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.near_copies import families
from pvminer_fast.annotations.sources import Split
from pvminer_fast.annotations.triples import Triple, label_of, parse_output
from pvminer_fast.batching.dataset import prepare_examples, training_tokenizer
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.config import Config
from pvminer_fast.costs.saving import ample_arranger, token_saving
from pvminer_fast.files.records import Record

# Accents, symbols, typographic marks and emoji in UTF-8 as Windows-1252 shows them, and the mark of a lost character.
_GARBLED = re.compile("[\u00c2\u00c3][\u00a0-\u00bf]|\u00e2\u20ac|\u00f0\u0178|\ufffd")


class Lengths(BaseModel):
    median: int
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> Self:
        return cls(median=median_low(lengths), longest=max(lengths))


class SplitFindings(BaseModel):
    messages: int
    without_triples: int
    examples: int | None = None  # more than the messages, where long ones are cut into windows
    pairs: int
    labels: dict[str, int]  # triples by "Code: Sub-code"
    prompt_tokens: Lengths
    answer_tokens: Lengths
    spans_not_in_message: list[str]  # the message's id or row, for each


class Findings(Record):
    splits: dict[str, SplitFindings]
    ranks: int
    tokens_pairwise: float  # a step
    tokens_computed: float
    warnings: list[str]
    agreement: Agreement | None = None


def check(config: Config, ranks: int = 1) -> Findings:
    """Read and tokenise the data as training would. What would stop training raises the same UserError here."""
    codebook = Codebook.load(config.data.codebook)
    paths = {name: path for name in ("train", "validation", "test") if (path := config.data.named(name))}
    files = {name: read_examples(None, config, name, grouped=True) for name in paths}
    annotated = {name: file.messages for name, file in files.items() if isinstance(file, MessageFile)}
    messages = {name: annotated.get(name) or list(map(_as_message, file)) for name, file in files.items()}
    tokenizer = training_tokenizer(config, files["train"])
    examples = {name: prepare_examples(files[name], config, tokenizer, path) for name, path in paths.items()}
    splits = {name: _describe(messages[name], examples[name], codebook) for name in paths}
    saving = token_saving(examples["train"], config, ample_arranger(config, tokenizer.source, ranks))
    is_chat = "train" not in annotated and not any(message.triples for message in messages["train"])
    return Findings(
        splits=splits,
        ranks=ranks,
        agreement=Agreement.of([message for own in annotated.values() for message in own], codebook),
        tokens_pairwise=saving.pairwise,
        tokens_computed=saving.computed,
        warnings=[
            *_overlaps(messages),
            *_near_copies(messages),
            *_conflicts(annotated),
            *_garbled(messages),
            *_oddities(splits, config),
            *(() if is_chat else _unused_labels(splits["train"])),
        ],
    )


def agreement_in(config: Config) -> Agreement | None:
    """Whether or not the config says how to settle disagreement."""
    data, codebook = config.data.model_copy(update={"disagreement": "first"}), Codebook.load(config.data.codebook)
    splits = (Split(data, name).messages(codebook, ()) for name in ("train", "validation", "test"))
    return Agreement.of([message for own in splits for message in own], codebook)


def _as_message(example: Example) -> Message:
    triples, query = parse_output(content_of(example.chosen)).triples, in_blocks(content_of(example.prompt[-1]))
    return Message(example.id, "", triples, None, query, place=example.id)


def _describe(messages: list[Message], examples: list[TokenizedExample], codebook: Codebook) -> SplitFindings:
    names = {
        (code, sub_code): label_of(code, sub_code)
        for code in codebook.codes
        for sub_code in codebook.sub_codes_of(code)
    }
    triples = [triple for message in messages for triple in message.triples]
    labels = Counter(dict.fromkeys(names.values(), 0))
    labels.update(names.get(triple[:2], "(not in the codebook)") for triple in triples)
    return SplitFindings(
        messages=len(messages),
        examples=len(examples),
        without_triples=sum(not message.triples for message in messages),
        pairs=sum(len(example.answers) - 1 for example in examples),
        labels=labels,
        prompt_tokens=Lengths.of([example.prompt_length for example in examples]),
        answer_tokens=Lengths.of([len(example.answers[0].ids) for example in examples]),
        spans_not_in_message=[
            one.place
            for one in messages
            for triple, start in one.marks
            if start is None and not one.contains(triple.span)
        ],
    )


def _overlaps(messages: dict[str, list[Message]]) -> Iterator[str]:
    for first, second in combinations(messages, 2):
        for field, problem in (("wording", "also stand in"), ("group", "share a data.group_by value with")):
            seen = {hash(getattr(message, field)) for message in messages[first]} - {hash("")}  # prompts can be long
            if shared := [message.place for message in messages[second] if hash(getattr(message, field)) in seen]:
                yield f"{len(shared)} message(s) of {second} {problem} {first}: {_some(shared)}."


def _near_copies(messages: dict[str, list[Message]]) -> Iterator[str]:
    """Exact copies are left to `_overlaps`."""
    if len(messages) == 1:
        return
    numbers = iter(families([message for own in messages.values() for message in own]))
    marked = {name: [(next(numbers), hash(one.wording), one.place) for one in own] for name, own in messages.items()}
    for first, second in combinations(messages, 2):
        related, exact, _ = map(set, zip(*marked[first], strict=True))
        if near := [place for family, wording, place in marked[second] if family in related and wording not in exact]:
            yield f"{len(near)} message(s) of {second} have a near copy in {first}: {_some(near)}."


def _conflicts(messages: dict[str, list[Message]]) -> Iterator[str]:
    for name, own in messages.items():
        versions: dict[object, dict[frozenset[Triple], str]] = {}  # the first place of each set of labels of a text
        for message in own:
            labels = frozenset(one._replace(span=" ".join(one.span.casefold().split())) for one in message.triples)
            versions.setdefault((hash(message.wording), message.direction, message.context), {}).setdefault(
                labels, message.place
            )
        if found := [" against ".join([*places.values()][:2]) for places in versions.values() if len(places) > 1]:
            yield f"{len(found)} text(s) of {name} have conflicting labels: {_some(found)}."


def _garbled(messages: dict[str, list[Message]]) -> Iterator[str]:
    for name, own in messages.items():
        if found := [message.place for message in own if _GARBLED.search(message.text or message.query)]:
            yield f"{len(found)} message(s) of {name} seem garbled by a wrong encoding: {_some(found)}."


def _oddities(splits: dict[str, SplitFindings], config: Config) -> Iterator[str]:
    for name, split in splits.items():
        if absent := split.spans_not_in_message:
            yield f"{len(absent)} Span(s) of {name} are not in their message: {_some(absent)}."
    if (longest := max(split.answer_tokens.longest for split in splits.values())) > config.predict.max_new_tokens:
        yield f"The longest answer has {longest} tokens, so predict.max_new_tokens would cut it off."


def _unused_labels(train: SplitFindings) -> Iterator[str]:
    if unseen := [label for label, count in train.labels.items() if not count]:
        yield f"{len(unseen)} label(s) of the codebook never occur in train: {_some(unseen)}."


def _some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return "; ".join(distinct[:5]) + (" and others" if len(distinct) > 5 else "")

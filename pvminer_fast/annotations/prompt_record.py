"""The prompt that a model was trained with, which prediction must repeat."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Self

from pydantic import BaseModel

from pvminer_fast.annotations.codebook import Codebook, Direction
from pvminer_fast.annotations.example import Example, content_of
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import parse_output
from pvminer_fast.errors import UserError

Share = Literal["always", "sometimes", "never"]


def _share(flags: Iterable[bool]) -> Share:
    seen = set(flags)
    return "sometimes" if len(seen) > 1 else "always" if True in seen else "never"


class PromptRecord(BaseModel):
    """Of ready-made pairs that no known template explains, only the system message is recorded."""

    system: str | None = None
    codebook: Codebook | None = None
    template: str | None = None  # its text
    directions: Share = "sometimes"  # how often the training messages had a TO_PAT_YN
    queries: Share = "sometimes"  # how often they brought their own prompt
    window: int | None = None
    columns: dict[str, str] = {}  # the headers of the training data, which new data is likely to have too

    @classmethod
    def _of(cls, prompter: Prompter, directions: Share, queries: Share) -> Self:
        settings = {
            "system": prompter.system,
            "codebook": prompter.codebook,
            "template": prompter.source,
            "window": prompter.window,
        }
        return cls.model_validate(settings | {"directions": directions, "queries": queries})

    @classmethod
    def of_messages(cls, prompter: Prompter, messages: Sequence[Message]) -> Self:
        directions = _share(message.direction is not None for message in messages)
        return cls._of(prompter, directions, _share(bool(message.query_blocks) for message in messages))

    @classmethod
    def of_pairs(
        cls, prompter: Prompter, examples: Iterable[Example], earlier: "PromptRecord | None"
    ) -> "PromptRecord":
        """The config's prompt if it is the pairs' own, or is the one that the model has already been trained with."""
        if earlier and earlier.codebook and not any(earlier._differences(prompter)):
            return earlier
        directed, labelled = set(), False
        for example in examples:
            triples, fitting = parse_output(content_of(example.chosen)).triples, prompter.directions_of(example.prompt)
            if not fitting or not all(prompter.codebook.allows(triple, None) for triple in triples):
                return cls(system=prompter.system)
            directed |= {direction is not None for direction in fitting}
            labelled = labelled or bool(triples)
        return cls._of(prompter, _share(directed), "never") if labelled else cls(system=prompter.system)

    def prompter(
        self,
        codebook: Codebook | None = None,
        template: str | None = None,
        system: str | None = None,
        window: int | None = None,
    ) -> Prompter:
        """The recorded prompt, with any of its parts replaced. A `window` of 0 is none."""
        if not (codebook := codebook or self.codebook):
            raise UserError(
                "This model does not record its prompt. Give the --codebook that it was trained with, such as "
                "`pv-miner`, and any --template and --system."
            )
        system = self.system if system is None else system
        window = self.window if window is None else window or None
        return Prompter(
            codebook, template or self.template, system, shows_direction=self.directions != "never", window=window
        )

    def check(self, prompter: Prompter, messages: Sequence[Message]) -> None:
        """Refuse to give the model another kind of prompt than it was trained with."""
        if problems := [*self._differences(prompter), *self._unfit(prompter, messages)]:
            raise UserError(
                f"The prompt would differ from the one that the model was trained with: {'; '.join(problems)}. "
                "That can ruin its answers. Mend it, or give --other-prompt."
            )

    def _differences(self, prompter: Prompter) -> Iterator[str]:
        if self.codebook:
            if self.codebook.model_dump_json() != prompter.codebook.model_dump_json():
                yield "--codebook is another (leave it out)"
            elif self.queries != "always" and self._frames(prompter.shows_direction) != prompter.frames:
                yield "--template is another (leave it out)"
        if (self.system or None) != (prompter.system or None) and (self.codebook or self.system):
            yield "--system is another (leave it out)"

    def _frames(self, shows_direction: bool) -> dict[Direction | None, list[str]]:
        assert self.codebook
        return Prompter(self.codebook, self.template, shows_direction=shows_direction).frames

    def _unfit(self, prompter: Prompter, messages: Sequence[Message]) -> Iterator[str]:
        shown = prompter.varies_with_direction
        found: dict[str, list[str]] = {}
        for message in (message for message in messages if message.wording):
            direction: Direction | None = message.direction
            if message.query_blocks:
                fits = self.queries != "never" or prompter.directions_of(prompter.chat(message))
                problem = None if fits else "have a `query` of their own, where it read `text`"
            elif self.queries == "always":
                problem = "have no `query`, the whole prompt, which it always read"
            elif shown and self.directions == ("never" if direction else "always"):
                problem = (
                    "have a TO_PAT_YN, which it never saw" if direction else "have no TO_PAT_YN, which it always saw"
                )
            else:
                problem = None
            if problem:
                found.setdefault(problem, []).append(message.place)
        for problem, places in found.items():
            yield f"{len(places):,} message(s), the first being {places[0]}, {problem}"

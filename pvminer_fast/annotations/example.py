"""What the readers hand to the trainer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its gold answer, with every rejected answer paired with it."""

    id: str  # the row's id, or else its place in the file, such as "row 12"; never text
    prompt: tuple[dict[str, str], ...]  # chat messages with `role` and `content`, the system message included
    chosen: str
    rejected: tuple[str, ...] = ()

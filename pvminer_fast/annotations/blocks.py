"""Prompts held so that an instruction which many of them start with is in memory once."""

from functools import lru_cache

_BLOCK_CHARACTERS = 512

Blocks = tuple[str, ...]


def in_blocks(text: str) -> Blocks:
    """Pieces that join to `text`. Texts with the same start share the strings that hold it."""
    return tuple([_first_copy(text[at : at + _BLOCK_CHARACTERS]) for at in range(0, len(text), _BLOCK_CHARACTERS)])


@lru_cache(maxsize=8192)
def _first_copy(block: str) -> str:
    return block

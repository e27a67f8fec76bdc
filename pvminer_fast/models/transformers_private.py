"""Every private name of transformers that we use. tests/test_private_names.py fails when one changes."""

import copy
from typing import Any


def with_attention(config: Any, name: str) -> Any:
    """A copy of a model's config under which its modules call the attention function registered as `name`."""
    changed = copy.copy(config)
    changed._attn_implementation = name
    return changed

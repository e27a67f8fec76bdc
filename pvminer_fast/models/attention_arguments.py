"""What transformers may pass to an attention function of ours. Each argument is honoured or refused."""

from collections.abc import Mapping
from typing import Any

from pvminer_fast.errors import UserError

_WITHOUT_EFFECT = frozenset({"position_ids", "cache_position", "use_cache", "output_router_logits"})


def check_arguments(mask: object, arguments: Mapping[str, Any]) -> None:
    for name, value in {"attention_mask": mask, **arguments}.items():
        off = value is None or (isinstance(value, int | float) and not value)
        if not off and name not in _WITHOUT_EFFECT:
            raise UserError(f"model: its attention uses `{name}`, which is not supported.")

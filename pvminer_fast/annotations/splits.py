"""Dividing messages into train, validation and test so that no group is on two sides."""

from collections.abc import Mapping, Sequence
from hashlib import sha256

from pvminer_fast.annotations.messages import Message
from pvminer_fast.errors import UserError


def split_messages(messages: Sequence[Message], shares: Mapping[str, float], seed: int) -> dict[str, list[Message]]:
    """Hold out about the given share for each named split; the rest is `train`. The file's order plays no part.

    Whole groups move together. Messages without a group are grouped by their wording.
    """
    groups: dict[str, list[int]] = {}
    for index, message in enumerate(messages):
        groups.setdefault(message.group or message.wording, []).append(index)
    if len(groups) <= len(shares):
        raise UserError(
            f"data.train has {len(groups)} distinct messages or groups, too few to split. "
            "Add some, or set data.validation and data.test."
        )
    waiting = sorted(groups, key=lambda group: sha256(f"{seed}/{group}".encode()).digest())
    split_of: dict[int, str] = {}
    for position, (name, share) in enumerate(shares.items()):
        wanted, taken = share * len(messages), 0
        # The smallest group goes where none fits, and a group is left for each split still to come.
        for group in list(waiting):
            if taken + len(groups[group]) / 2 <= wanted and len(waiting) > len(shares) - position:
                waiting.remove(group)
                split_of |= dict.fromkeys(groups[group], name)
                taken += len(groups[group])
        if not taken:
            waiting.remove(smallest := min(waiting, key=lambda group: len(groups[group])))
            split_of |= dict.fromkeys(groups[smallest], name)
    splits: dict[str, list[Message]] = {name: [] for name in ("train", *shares)}
    for index, message in enumerate(messages):
        splits[split_of.get(index, "train")].append(message)
    return splits

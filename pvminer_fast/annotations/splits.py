"""Dividing messages into train, validation and test so that no group, and no near copy, is on two sides."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.near_copies import components, families
from pvminer_fast.errors import UserError

log = logging.getLogger(__name__)


def split_messages(messages: Sequence[Message], shares: Mapping[str, float], seed: int) -> dict[str, list[Message]]:
    """Hold out about the given share for each named split; the rest is `train`. The file's order plays no part."""
    splits: dict[str, list[Message]] = {name: [] for name in ("train", *shares)}
    sides = _sides(messages, seed, len(shares) + 1, partial(_draw, shares=shares))
    for message, side in zip(messages, sides, strict=True):
        splits[side].append(message)
    return splits


def in_folds(messages: Sequence[Message], count: int, seed: int) -> list[int]:
    """Each message's fold, from 0."""
    return _sides(messages, seed, count, partial(_deal, count=count))


def _sides[T](
    messages: Sequence[Message], seed: int, count: int, draw: Callable[[Sequence[bytes]], list[T]]
) -> list[T]:
    """Whole groups move together. Messages without a group are grouped by their wording.

    Only if that parts near copies are their groups joined and the split drawn again, so other data keeps its split.
    """
    groups = [sha256(f"{seed}/{message.group or message.wording}".encode()).digest() for message in messages]
    if len(set(groups)) < count:
        raise UserError(
            f"data.train has {len(set(groups))} distinct messages or groups, too few to split in {count}. "
            "Add some, or set data.validation and data.test."
        )
    sides, family = draw(groups), families(messages)
    joined = _join(groups, family)
    if _parted(joined, sides) and len(set(joined)) >= count:
        before, sides = sides, draw(joined)
        moved = sum(old != new for old, new in zip(before, sides, strict=True))
        log.warning(
            "Keeping near copies in one split moved %d of %d messages. A run folder split without that trains again.",
            *(moved, len(messages)),
        )
    if parted := _parted(family, sides):
        log.warning("%d messages cannot share a split with their near copies: too few groups would be left.", parted)
    return sides


def _deal(groups: Sequence[bytes], count: int) -> list[int]:
    """Each group goes to the fold with the fewest messages so far, the largest groups first."""
    sizes, fold_of = [0] * count, {}
    for group, size in sorted(Counter(groups).items(), key=lambda item: (-item[1], item[0])):
        fold_of[group] = fold = sizes.index(min(sizes))
        sizes[fold] += size
    return [fold_of[group] for group in groups]


def _draw(groups: Sequence[bytes], shares: Mapping[str, float]) -> list[str]:
    """The split of each message, given its group's digest. Groups are taken in the order of their digests."""
    waiting = dict(sorted(Counter(groups).items()))
    split_of: dict[bytes, str] = {}
    for position, (name, share) in enumerate(shares.items()):
        wanted, taken = share * len(groups), 0
        # The smallest group goes where none fits, and a group is left for each split still to come.
        for group, size in list(waiting.items()):
            if taken + size / 2 <= wanted and len(waiting) > len(shares) - position:
                split_of[group] = name
                taken += waiting.pop(group)
        if not taken:
            del waiting[smallest := min(waiting, key=waiting.__getitem__)]
            split_of[smallest] = name
    return [split_of.get(group, "train") for group in groups]


def _join(groups: Sequence[bytes], family: Sequence[int]) -> list[bytes]:
    """Groups that near copies connect get one digest, unless together they hold most of the messages."""
    first: dict[object, int] = {}
    links = [(first.setdefault(tie, at), at) for ties in (groups, family) for at, tie in enumerate(ties)]
    parts = components(len(groups), links)
    sizes, lowest = Counter(parts), dict(sorted(zip(parts, groups, strict=True), reverse=True))
    # The lowest of several digests would come early, and favour the held-out splits. Read backwards, it does not.
    names = {part: lowest[part][::-1] for part, own in zip(parts, groups, strict=True) if own != lowest[part]}
    names = {part: name for part, name in names.items() if 2 * sizes[part] <= len(groups)}
    return [names.get(part, own) for part, own in zip(parts, groups, strict=True)]


def _parted(ties: Sequence[object], sides: Sequence[object]) -> int:
    """How many messages are tied to one in another split."""
    spread = Counter(tie for tie, _ in set(zip(ties, sides, strict=True)))
    return sum(spread[tie] > 1 for tie in ties)

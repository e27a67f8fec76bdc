"""YAML within limits, with errors that name the line and quote no text."""

import re
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import MAX_SETTINGS_BYTES, decode

MAX_DEPTH = 50
MAX_VALUES = 200_000  # with each alias written out
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_TAG = "tag:yaml.org,2002:"


def quoted_key(key: str) -> str:
    """A file of messages can be given for one of settings, and any of its lines with a colon then has a key."""
    return f"`{key}`" if re.fullmatch(r"[a-z0-9_.-]{1,40}", key) else "(not shown, as it may be a message's text)"


class _Extent(NamedTuple):
    """Of a YAML value with its aliases written out."""

    depth: int
    values: int
    characters: int


class _Loader(yaml.SafeLoader):
    """PyYAML within limits, and without those of its habits that change a value silently."""

    def __init__(self, text: str, as_written: bool) -> None:
        super().__init__(text)
        self._as_text = {"timestamp", "value", *(("bool", "float") if as_written else ())}
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._values = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """`010` is not octal, `12:30` not a number and `2027-01-02` not a date. A setting's type converts them."""
        tag = super().resolve(kind, value, implicit).removeprefix(_TAG)
        return _TAG + ("str" if tag in self._as_text or (tag == "int" and not _DECIMAL.fullmatch(value)) else tag)

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        self._depth, self._values = self._depth + 1, self._values + 1
        _check_extent(_Extent(self._depth, self._values, 0), mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extents[node] = _check_extent(self._measure(node), mark)
        elif node not in self._extents:
            raise yaml.MarkedYAMLError(problem="an alias stands inside its own anchor", problem_mark=mark)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            if re.search(r"[\ud800-\udfff]", node.value):
                raise yaml.MarkedYAMLError(problem="an escape gives half of a character", problem_mark=node.start_mark)
            return _Extent(1, 1, len(node.value))
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        depths, values, characters = zip((0, 1, 0), *(self._extents[child] for child in children), strict=True)
        return _Extent(max(depths) + 1, sum(values), sum(characters))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):  # as from `!!int ten`
            raise yaml.MarkedYAMLError(
                problem="a value is not of its tag's type", problem_mark=node.start_mark
            ) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets the last of two equal keys win, which would silently drop a whole section."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {quoted_key(key.value)} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return node


def _check_extent(extent: _Extent, mark: Any) -> _Extent:
    limits = _Extent(MAX_DEPTH, MAX_VALUES, MAX_SETTINGS_BYTES)
    for found, limit, what in zip(extent, limits, ("levels of nesting", "values", "characters"), strict=True):
        if found > limit:
            raise yaml.MarkedYAMLError(problem=f"more than {limit:,} {what}, aliases included", problem_mark=mark)
    return extent


def parse_yaml(text: str | bytes, source: str | Path, *, as_written: bool = False) -> Any:
    """With `as_written`, for a file of names, `No` and `1.10` stay text too."""
    if len(text) > MAX_SETTINGS_BYTES:
        raise UserError(f"{source} is larger than {MAX_SETTINGS_BYTES >> 20} MiB. Check that it is the right file.")
    text = decode(text, source) if isinstance(text, bytes) else text
    try:
        return _Loader(text, as_written).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Its no-break spaces do not count as spaces." if "\u00a0" in text else ""
        problem = re.sub(r"""(alias|tag|handle) ['"].*""", r"\1", str(error.problem))  # without the file's words
        raise UserError(f"{source}{line}: {problem}. Mend the YAML.{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two from an escape that names no character
        raise UserError(f"{source} is not YAML text. Save it as UTF-8, without control characters.") from None

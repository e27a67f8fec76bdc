"""The codes in brat's `annotation.conf`: the types of span, and under each the values of its attributes."""

import re
from collections import defaultdict
from pathlib import Path

from pvminer_fast.annotations.tools.tasks import Codes
from pvminer_fast.files.text_files import read_text

_SECTIONS = {"entities": "<ENTITY>", "spans": "<ENTITY>", "events": "<EVENT>"}  # and the name for all of its types


def read_codes(path: Path) -> Codes:
    types: list[tuple[tuple[str, ...], str]] = []  # each one's path, and the name for its section
    attributes: dict[str, list[str]] = defaultdict(list)  # the values that each type, or section, can have
    macros: dict[str, str] = {}
    parents: list[tuple[int, str]] = []  # their indents and names
    section = ""
    for line in read_text(path).splitlines():
        words = line.split()
        if not words or words[0].startswith("#") or set(words[0]) == {"-"}:
            continue
        if heading := re.fullmatch(r"\[(.*)\]", line.strip()):
            section, parents = heading[1].strip().lower(), []
        elif macro := re.fullmatch(r"(<[\w-]+>)\s*=\s*(.*)", line.strip()):
            macros[macro[1]] = macro[2]
        elif section in _SECTIONS:
            indent, name = len(line) - len(line.lstrip()), words[0].lstrip("!").partition("|")[0]
            parents = [*(parent for parent in parents if parent[0] < indent), (indent, name)]
            types.append((tuple(name for _, name in parents), _SECTIONS[section]))
        elif section == "attributes":
            arguments = dict(re.findall(r"\b(Arg|Value):\s*([^\s,]+)", line))
            for target in _alternatives(arguments.get("Arg", ""), macros):
                attributes[target] += _alternatives(arguments.get("Value", words[0]), macros)
    codes: list[tuple[str, ...]] = []
    for names, kind in types:
        codes += [names, *((*names, value) for key in (names[-1], kind, "<ANY>") for value in attributes[key])]
    return [(names, "") for names in dict.fromkeys(codes)]


def _alternatives(choice: str, macros: dict[str, str]) -> list[str]:
    return [name for part in choice.split("|") for name in macros.get(part, part).split("|")]

"""A REFI-QDA project, as NVivo, ATLAS.ti and MAXQDA export it. Each text source is a message."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.annotations.tools import refi
from pvminer_fast.annotations.tools.offsets import squeezed
from pvminer_fast.annotations.tools.refi import guid
from pvminer_fast.annotations.tools.tasks import JOINER, Counting, Export, Highlight, Task, fragment
from pvminer_fast.errors import UserError

_EXPORTERS = [  # a pattern for the project's `origin`, the tool, and its rule
    ("nvivo.*windows", "NVivo", Counting("UTF-16 units", 2)),
    ("nvivo", "NVivo", Counting("UTF-16 units")),
    ("atlas", "ATLAS.ti", Counting(line_end=1)),
    ("maxqda", "MAXQDA", Counting()),
    ("", "the exporting tool", Counting()),
]
_COUNTINGS = [
    Counting(unit, line_end, inclusive)
    for inclusive in (False, True)
    for line_end in (None, 1, 2)
    for unit in ("code points", "UTF-16 units")
]


def read(path: Path) -> Export:
    with refi.opened(path) as archive:
        root = archive.project
        tool, rule = next(entry[1:] for entry in _EXPORTERS if re.search(entry[0], root.get("origin", ""), re.I))
        export = Export(path, tool, list(dict.fromkeys([rule, *_COUNTINGS])), from_text_files=True)
        project = _Project(export, root)
        for number, source in enumerate(root.iterfind("Sources/*"), 1):
            body = source if source.tag == "TextSource" else source.find("Representation")
            if body is None:
                export.left_out["sources without text"] += 1
            else:
                text = _text(archive, export, number, body)
                with export.reading(number):
                    export.tasks += project.tasks(number, source, body, text)
    if not export.tasks:
        raise UserError(f"{path} has no text sources. Add the messages to the project as text documents.")
    export.left_out["codings of images, audio, video, PDF regions or notes"] += (
        sum(1 for _ in root.iter("Coding")) - project.codings_read
    )
    export.left_out["codes of cases"] += len(root.findall("Cases/Case/CodeRef"))
    export.left_out["notes"] += len(root.findall("Notes/Note"))
    export.left_out["links"] += len(root.findall("Links/Link"))
    return export


def _text(archive: refi.Archive, export: Export, number: int, body: Element) -> str:
    scheme, _, name = body.get("plainTextPath", "").rpartition("://")
    text = archive.source(name, f"{export.path}, row {number}: the text") if scheme in ("internal", "") else None
    if text is None and (text := body.findtext("PlainTextContent")) is None:
        raise export.error(
            number, "the source's plain text is not in the archive. Export the project with its sources included."
        )
    return text


class _Project:
    """What sources refer to by GUID."""

    def __init__(self, export: Export, root: Element) -> None:
        self.export, self.codings_read = export, 0
        self.labels = {key: JOINER.join(names) for key, (names, _) in refi.codes(root).items()}
        self.variables = {guid(variable): variable.get("name") for variable in root.iterfind("Variables/Variable")}
        users = {guid(user): user.get("name") for user in root.iterfind("Users/User")}
        namesakes = Counter(users.values())
        self.users = {key: name for key, name in users.items() if name and namesakes[name] == 1}
        self.cases = {guid(case): case for case in root.iterfind("Cases/Case")}
        self.members: dict[str, list[str]] = defaultdict(list)  # the cases of each source and selection
        for key, case in self.cases.items():
            for member in (*case.iterfind("SourceRef"), *case.iterfind("SelectionRef")):
                self.members[guid(member, "targetGUID")].append(key)

    def tasks(self, number: int, source: Element, body: Element, text: str) -> Iterator[Task]:
        wholes = [source] if body is source else [source, body]
        holders = [*wholes, *body.iterfind("PlainTextSelection")]
        codings = [(holder, coding) for holder in holders for coding in holder.iterfind("Coding")]
        self.codings_read += len(codings)
        targets = [guid(coding.find("CodeRef"), "targetGUID") for _, coding in codings]
        cases = [key for holder in holders for key in self.members.get(guid(holder), ())]
        fields = self._fields(source, [*cases, *(target for target in targets if target in self.cases)])
        id_, bare_text = guid(source) or f"row {number}", squeezed(text)
        tasks: dict[str, Task] = {}
        for (holder, coding), target in zip(codings, targets, strict=True):
            if target in self.cases:
                continue
            if target not in self.labels:
                raise self.export.error(number, "a coding's code is not in the codebook. Export the project again.")
            user = guid(coding, "creatingUser") or guid(holder, "creatingUser") * (holder not in wholes)
            task = tasks.setdefault(user, Task(number, text, id_, fields, self.users.get(user, user) or None))
            task.if_empty = Unlabelled.UNCODED
            if holder in wholes:
                task.classes.append(self.labels[target])
            else:
                offsets = fragment(holder.get("startPosition"), holder.get("endPosition"))
                task.marks.append(Highlight(self.labels[target], (offsets,), hint=_hint(holder, bare_text)))
        yield from tasks.values() or [Task(number, text, id_, fields, if_empty=Unlabelled.UNCODED)]

    def _fields(self, source: Element, case_keys: list[str]) -> dict[str, str]:
        """Where a source belongs to several cases, their different values are joined."""
        found: dict[str, set[str]] = defaultdict(set)
        for key in case_keys:
            found["case"].add(self.cases[key].get("name") or key)
            for name, value in self._values(self.cases[key]).items():
                found[name].add(value)
        joined = {name: ", ".join(sorted(values)) for name, values in found.items()}
        return {"document": source.get("name", "")} | joined | self._values(source)

    def _values(self, owner: Element) -> dict[str, str]:
        return {
            name: value.text
            for entry in owner.iterfind("VariableValue")
            if (name := self.variables.get(guid(entry.find("VariableRef"), "targetGUID")))
            for value in entry
            if value.tag.endswith("Value") and value.text
        }


def _hint(selection: Element, bare_text: str) -> str | None:
    """A selection's name is often its text, shortened with an ellipsis. It can also be its offsets, or a title."""
    beginning = re.split(r"\u2026|\.\.\.", selection.get("name", ""))[0]
    is_text = re.search(r"[^\d\s,:()-]", beginning) and squeezed(beginning) in bare_text
    return beginning if is_text else None

"""REFI-QDA's archive, XML and codes. Nothing is unpacked to disk, and no path or entity is followed."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from pvminer_fast.annotations.formats.limits import refusing_damage
from pvminer_fast.annotations.tools.tasks import Codes
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import decode, read_text

MAX_XML_BYTES = 256 << 20
MAX_SOURCE_BYTES = 16 << 20
MAX_READ_BYTES = 1 << 30  # of the XML and the texts together; media are never unpacked
MAX_ELEMENTS = 5_000_000
MAX_DEPTH = 50


class Archive:
    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self.path, self._file, self._left = path, file, MAX_READ_BYTES
        # Exporters differ in case, in slashes, and in the name of the XML. Zipping a folder again adds a level.
        members = {item.filename.replace("\\", "/").casefold(): item for item in file.infolist()}
        members = {name: item for name, item in members.items() if not name.rpartition("/")[2].startswith("._")}
        projects = [name for name in members if name.endswith(".qde")]
        if len(projects) != 1:
            raise UserError(f"{path} holds {len(projects)} .qde files, and a project has one. Export it again.")
        self._members, self._top = members, projects[0][: projects[0].rfind("/") + 1]
        self.project = _parse(path, self._text(members[projects[0]], MAX_XML_BYTES, f"{path}: the project's XML"))

    def source(self, name: str, what: str) -> str | None:
        """The text that `internal://name` stands for."""
        item = self._members.get(f"{self._top}sources/{name.casefold()}")
        return None if item is None else self._text(item, MAX_SOURCE_BYTES, what)

    def _text(self, item: zipfile.ZipInfo, limit: int, what: str) -> str:
        if item.file_size > limit:
            raise UserError(f"{what} unpacks to more than {limit >> 20} MiB. Split it.")
        if item.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # which unpack without a bound
            raise UserError(f"{what} is packed in a way that is not read. Zip the project again, with Deflate.")
        self._left -= item.file_size
        if self._left < 0:
            raise UserError(f"{self.path} holds more than {MAX_READ_BYTES >> 20:,} MiB of text. Split the project.")
        with self._file.open(item) as member:
            return decode(member.read(item.file_size + 1), what)


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    remedy = "a REFI-QDA project. Export it again, without a password"
    with refusing_damage(path, remedy), zipfile.ZipFile(path) as file:
        yield Archive(path, file)


def read_codes(path: Path) -> Codes:
    if path.suffix.lower() == ".qdc":
        return list(codes(_parse(path, read_text(path))).values())
    with opened(path) as archive:
        return list(codes(archive.project).values())


def codes(root: Element) -> dict[str, tuple[tuple[str, ...], str]]:
    """Each code's path and description, by its GUID. NVivo also lists its cases as codes."""
    cases = {guid(case) for case in root.iterfind("Cases/Case")}

    def under(parent: Element, above: tuple[str, ...]) -> Iterator[tuple[str, tuple[tuple[str, ...], str]]]:
        for code in parent.iterfind("Code"):
            names = (*above, code.get("name", "").strip())
            if guid(code) not in cases:
                yield guid(code) or repr(names), (names, code.findtext("Description", "").strip())
                yield from under(code, names)

    return dict(entry for top in root.iter("Codes") for entry in under(top, ()))


def guid(element: Element | None, attribute: str = "guid") -> str:
    return "" if element is None else element.get(attribute, "").strip("{} ").lower()


def _parse(path: Path, xml: str) -> Element:
    """Names lose their namespace, which differs between exporters."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = count = 0

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal depth, count
        depth, count = depth + 1, count + 1
        if depth > MAX_DEPTH or count > MAX_ELEMENTS:
            raise UserError(f"{path}: its XML has over {MAX_DEPTH} levels or {MAX_ELEMENTS:,} elements. Split it.")
        builder.start(name.rpartition(":")[2], attributes)

    def end(name: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(name.rpartition(":")[2])

    def refuse_doctype(*_: object) -> None:
        raise UserError(f"{path}: its XML has a DOCTYPE, which could define entities. Export it again.")

    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, builder.data
    parser.StartDoctypeDeclHandler, parser.buffer_text = refuse_doctype, True
    try:
        parser.Parse(xml.lstrip(), True)
    except expat.ExpatError as error:
        raise UserError(f"{path}: its XML is not valid ({error}). Export it again.") from None
    root = builder.close()
    if root.tag not in ("Project", "CodeBook"):
        raise UserError(f"{path} is neither a REFI-QDA project nor a codebook. Export it as one.")
    return root

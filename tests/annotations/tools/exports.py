"""One invented, model-labelled message, and how each tool would write it."""

import zipfile
from pathlib import Path
from xml.sax.saxutils import quoteattr

from pvminer_fast.annotations.tools import from_exports

TEXT = "Hola 👩🏽‍⚕️ José 😀😀,\r\nmy rent is due and the cafe\u0301 closed.\r\nPlease refill my inhaler."
LABELLED = [  # nested, overlapping, and on both sides of a line end
    ("Greeting", "José 😀😀"),
    ("SDOH", "my rent is due"),
    ("Money", "rent"),
    ("Work", "due and the cafe\u0301 closed"),
    ("Request", "refill my inhaler"),
]
UNIX = TEXT.replace("\r\n", "\n")


def triples(text=TEXT, labelled=LABELLED):
    return [{"Code": label, "Span": span, "start": text.index(span)} for label, span in labelled]


def utf16(text):
    return len(text.encode("utf-16-le")) // 2


def spans(count=len, text=TEXT):
    """Start, end, label and quote, for a tool that measures a text with `count`."""
    return [
        (count(text[: text.index(span)]), count(text[: text.index(span)] + span), label, span)
        for label, span in reversed(LABELLED)
    ]


def rows(*records, text_key=None):
    return [row for _, row in from_exports(Path("export.json"), enumerate(records, 1), text_key)]


def selection(start, end, code, name="", user="u1"):
    return (
        f'<PlainTextSelection guid="s{start}{code}" name={quoteattr(name)} startPosition="{start}" endPosition="{end}">'
        f'<Coding creatingUser="{user}"><CodeRef targetGUID="{code}"/></Coding></PlainTextSelection>'
    )


def qdpx(folder, inside, origin="", text=TEXT, extra="", sources="", where="internal://A.txt", prolog=""):
    codes = "".join(f'<Code guid="{{{label.upper()}}}" name="{label}"/>' for label, _ in LABELLED)
    xml = (
        f'<?xml version="1.0" encoding="utf-8"?>{prolog}<Project xmlns="urn:QDA-XML:project:1.0" origin="{origin}">'
        '<Users><User guid="U1" name="Ana"/><User guid="U2" name="Ben"/></Users>'
        f'<CodeBook><Codes>{codes}<Code guid="care" name="Care"><Description> Being looked after </Description>'
        '<Code guid="drugs" name="Drugs"/></Code></Codes></CodeBook>'
        f'<Sources><TextSource guid="A" name="Mrs Quill" plainTextPath="{where}">{inside}</TextSource>{sources}'
        f"</Sources>{extra}</Project>"
    )
    path = folder / "study.qdpx"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("My study.qde", xml)
        archive.writestr("Sources/a.txt", "\ufeff" + text)
    return path

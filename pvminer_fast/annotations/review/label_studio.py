"""Predictions as Label Studio tasks with pre-annotations, and the labelling set-up that shows them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any
from xml.sax.saxutils import quoteattr

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.annotations.review.items import Item
from pvminer_fast.annotations.tools.tasks import JOINER
from pvminer_fast.annotations.triples import KEYS, Triple, label_of

MODEL_VERSION = "pvminer-fast"


def as_tasks(items: Sequence[Item], codebook: Codebook) -> Iterator[bytes]:
    tasks, unshown = [], 0
    for item in items:
        regions = dict(_regions(item, codebook))
        unshown += len(item.triples) - len(regions)
        prediction = {
            "model_version": MODEL_VERSION,
            "score": min(1, max(0, item.sureness)),
            "result": [*regions.values()],
        }
        tasks.append(
            {"data": {"text": item.message.text, "id": item.message.id} | item.columns, "predictions": [prediction]}
        )
    if unshown:
        warn_once(
            f"{unshown:,} triple(s) are left out, as Label Studio can show no invalid label, absent Span or repeat."
        )
    yield json.dumps(tasks, ensure_ascii=False, indent=1, default=str).encode(errors="backslashreplace") + b"\n"


def _regions(item: Item, codebook: Codebook) -> Iterator[tuple[object, dict[str, Any]]]:
    for number, found in enumerate(item.triples):
        triple, start, end = codebook.respell(Triple(*(found[key] for key in KEYS))), found["start"], found["end"]
        if start is not None and codebook.allows(triple, item.message.direction):
            label = label_of(triple.code, triple.sub_code, JOINER)
            value = {"start": start, "end": end, "text": item.message.text[start:end], "labels": [label]}
            region = {"id": f"t{number}", "from_name": "label", "to_name": "text", "type": "labels", "value": value}
            yield (start, end, label), region | ({} if found["confidence"] is None else {"score": found["confidence"]})


def labelling_config(codebook: Codebook) -> bytes:
    names = (label_of(code, sub_code, JOINER) for code in codebook.codes for sub_code in codebook.sub_codes_of(code))
    labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in names)
    view = f'  <Labels name="label" toName="text">\n{labels}  </Labels>\n  <Text name="text" value="$text"/>\n'
    return f"<View>\n{view}</View>\n".encode()

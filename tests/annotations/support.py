import json
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"
MARKER = "Zebulon Quixote"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not beside the checkout")


def triple(code, sub_code, span):
    return {"Code": code, "Sub-code": sub_code, "Span": span}


def answer(*triples):
    return json.dumps({"results": [triple(*one) for one in triples]}, ensure_ascii=False)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]

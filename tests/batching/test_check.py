from pvminer_fast.config import load_config
from pvminer_fast.pipeline.check import check
from tests.annotations.support import write_jsonl


def test_text_that_went_through_a_wrong_encoding_is_listed(tiny_qwen, tmp_path):
    texts = ["caf\u00e9", "can\u2019t", "\U0001f48a", "5 \u00b5g", "S\u00c3O PAULO"]
    texts += [text.encode().decode("cp1252") for text in texts[:4]]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "annotations": []} for text in texts])
    found = check(load_config("demo", [f"model={tiny_qwen}", f"data.train={path}"]))
    assert "4 message(s) of train seem garbled by a wrong encoding: row 6; row 7; row 8; row 9." in found.warnings

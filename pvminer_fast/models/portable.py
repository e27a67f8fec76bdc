"""The small files of a whole model that we save, written so that it loads wherever its base does.

They are the base's own, as transformers 5 would rewrite them in a form that version 4 misreads.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from pvminer_fast.models.chat import ChatTemplate, load_tokenizer
from pvminer_fast.models.source import read_json

_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip


def write_settings(folder: Path, chat: ChatTemplate, dtype: object = None, *, quantised: bool = False) -> None:
    """With these, any server builds the prompt that training built, decodes greedily and stops at the turn's end."""
    config = chat.source.settings
    if dtype:
        config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    if not quantised:
        config.pop("quantization_config", None)
    if "rope_type" in (rope := dict(config.get("rope_parameters") or {})) or "rope_theta" in rope:
        theta = {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
        config = theta | {"rope_scaling": None if rope.get("rope_type", "default") == "default" else rope} | config
    write_json(folder / "config.json", config)
    ends = chat.stop_ids
    greedy = {"do_sample": False, "temperature": 0.0}  # vLLM reads only the second
    write_json(folder / "generation_config.json", greedy | {"eos_token_id": ends, "pad_token_id": ends[0]})
    _write_tokenizer(folder, chat)
    for path in chat.source.base.glob("*processor_config.json"):  # servers load a multimodal model only with these
        shutil.copyfile(path, folder / path.name)


def _write_tokenizer(folder: Path, chat: ChatTemplate) -> None:
    source, tokenizer = chat.source, chat.tokenizer
    origin = source.tokenizer_folder
    if origin != source.base and (source.base / "tokenizer_config.json").exists():
        of_base = load_tokenizer(source.base)
        if (of_base.get_vocab(), of_base.special_tokens_map) == (tokenizer.get_vocab(), tokenizer.special_tokens_map):
            origin = source.base
    # With tekken.json, servers would use mistral-common's prompts in place of the template's.
    names = [*_TOKENIZER_FILES, *["tekken.json"] * (not (origin / "tokenizer.json").exists())]
    for path in [source.base / "tokenizer.model", *(origin / name for name in names)]:
        if path.exists():
            shutil.copyfile(path, folder / path.name)
    settings = read_json(path) if (path := origin / "tokenizer_config.json").exists() else {}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": tokenizer.chat_template})
    (folder / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")

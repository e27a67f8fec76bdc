"""Finding the files that `model` names. Nothing here imports torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from pvminer_fast.errors import UserError
from pvminer_fast.models.multimodal import text_config
from pvminer_fast.models.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, embedding_settings
from pvminer_fast.models.record import EXPORT_FILE, ModelRecord

WEIGHTS = "model*.safetensors"
NAME_THE_BASE = "Name its base with --base, or with `base_model` in a config."
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


class _LateBar(tqdm):
    """Shows only after two seconds, so that files in the cache draw no bar."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"delay": 2})

    def display(self, *arguments: Any, **keywords: Any) -> bool:
        return self.format_dict["elapsed"] > self.delay and super().display(*arguments, **keywords)


def _folder(name: str, patterns: list[str], revision: str | None = None) -> Path:
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    return _download(name, revision, *patterns)


@cache
def _download(name: str, revision: str | None, *patterns: str) -> Path:
    wanted: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}
    try:
        return Path(snapshot_download(name, tqdm_class=_LateBar, **wanted))
    except (OSError, ValueError) as error:
        raise UserError(
            f"model: `{name}` is not a folder, and the Hugging Face Hub did not give it ({type(error).__name__}). "
            "Check the name and your access to it, or give a local folder."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError):
        raise UserError(f"model: {path} is missing or damaged. Give a transformers model or a PEFT adapter.") from None


@dataclass(frozen=True)
class ModelSource:
    """A base model, and the LoRA adapter on it if `model` named one."""

    base_name: str  # a hub name or an absolute path: what an adapter records as its base
    base: Path  # holds the config and tokenizer; the weights too, after `fetch_weights`
    adapter: Path | None
    adapter_config: dict[str, Any] | None
    quantize: str | None = None  # as the config asks

    @classmethod
    def resolve(cls, model: str, base: str | None = None, quantize: str | None = None) -> Self:
        """`base` says where an adapter's base is now, in place of the name that the adapter holds."""
        folder, adapter, adapter_config = _folder(model, [*_SMALL_FILES, ADAPTER_WEIGHTS]), None, None
        if (folder / ADAPTER_CONFIG).exists():
            adapter, adapter_config = folder, read_json(folder / ADAPTER_CONFIG)
            model = base or str(adapter_config.get("base_model_name_or_path"))
            try:
                folder = _folder(model, _SMALL_FILES, adapter_config.get("revision"))
            except UserError as error:
                raise error if base else UserError(f"{error} It is the base of {adapter}. {NAME_THE_BASE}") from None
        elif base:
            raise UserError(f"--base and `base_model` are for an adapter, and {model} is a whole model. Leave it out.")
        read_json(folder / "config.json")
        return cls(
            str(folder) if Path(model).expanduser().is_dir() else model, folder, adapter, adapter_config, quantize
        )

    @cached_property
    def record(self) -> ModelRecord | None:
        return ModelRecord.read(self.adapter or self.base)

    @property
    def stored_in_nf4(self) -> bool:
        return is_nf4(self.settings.get("quantization_config") or {})

    @property
    def in_nf4(self) -> bool:
        """An adapter keeps the weights that it was trained on."""
        return bool(self.quantize or (self.record and self.record.quantize) or self.stored_in_nf4)

    @property
    def is_tuned(self) -> bool:
        return bool(self.adapter or self.record or (self.base / EXPORT_FILE).exists())

    @cached_property
    def changed_settings(self) -> dict[str, Any]:
        """Of `config.json`, by an adapter that brings its own embeddings."""
        return embedding_settings(self.adapter, self.adapter_config or {}) if self.adapter else {}

    @property
    def settings(self) -> dict[str, Any]:
        """The model's `config.json`."""
        return read_json(self.base / "config.json") | self.changed_settings

    @cached_property
    def config(self) -> Any:
        """The same as a transformers config, of the text side alone."""
        from transformers import AutoConfig

        try:
            return text_config(AutoConfig.from_pretrained(self.base, trust_remote_code=False, **self.changed_settings))
        except ValueError:
            raise UserError(f"model: transformers does not know the architecture in {self.base}.") from None

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.base

    @property
    def context_length(self) -> int:
        return short_rope_length(self.config) or self.config.max_position_embeddings

    def fetch_weights(self) -> list[Path]:
        """The base model's weight files, downloaded if need be."""
        revision = (self.adapter_config or {}).get("revision")
        if not (found := sorted(_folder(self.base_name, [*_SMALL_FILES, WEIGHTS], revision).glob(WEIGHTS))):
            raise UserError(f"model: {self.base_name} has no {WEIGHTS}. Save it with `save_pretrained`.")
        return found


def short_rope_length(config: Any) -> int | None:
    """Of a transformers config with LongRoPE. Past this length, every token's frequencies change."""
    rope = config.rope_parameters
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def is_nf4(quantization: Mapping[str, Any]) -> bool:
    return bool(quantization.get("load_in_4bit")) and quantization.get("bnb_4bit_quant_type") == "nf4"


def is_mxfp4(settings: Mapping[str, Any]) -> bool:
    """Whether the experts are stored as gpt-oss ships them. They are dequantised as they load."""
    method = (settings.get("quantization_config") or {}).get("quant_method")
    return settings.get("model_type") == "gpt_oss" and method == "mxfp4"

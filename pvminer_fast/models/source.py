"""The files that `model` names: finding and loading them, and refusing what we cannot train exactly."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import family_of

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


class _LateBar(tqdm):
    """Shows only after two seconds, so that files in the cache draw no bar."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"delay": 2})

    def display(self, *arguments: Any, **keywords: Any) -> bool:
        return self.format_dict["elapsed"] > self.delay and super().display(*arguments, **keywords)


def _folder(name: str, patterns: list[str]) -> Path:
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    return _download(name, *patterns)


@cache
def _download(name: str, *patterns: str) -> Path:
    try:
        return Path(
            snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"], tqdm_class=_LateBar)
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"model: `{name}` is not a folder, and the Hugging Face Hub did not give it ({type(error).__name__}). "
            "Check the name and your access to it, or give a local folder."
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise UserError(f"model: {path} is missing or damaged. Give a transformers model or a PEFT adapter.") from None


@dataclass(frozen=True)
class ModelSource:
    """A base model, and the LoRA adapter on it if `model` named one."""

    base_name: str  # a hub name or an absolute path: what an adapter records as its base
    base: Path  # holds the config and tokenizer; the weights too, after `fetch_weights`
    adapter: Path | None
    adapter_config: dict[str, Any] | None

    @classmethod
    def resolve(cls, model: str) -> Self:
        folder, adapter, adapter_config = _folder(model, [*_SMALL_FILES, ADAPTER_WEIGHTS]), None, None
        if (folder / "adapter_config.json").exists():
            adapter, adapter_config = folder, _read_json(folder / "adapter_config.json")
            model = str(adapter_config.get("base_model_name_or_path"))
            folder = _folder(model, _SMALL_FILES)
        _read_json(folder / "config.json")
        return cls(str(folder) if Path(model).expanduser().is_dir() else model, folder, adapter, adapter_config)

    @cached_property
    def config(self) -> Any:
        """The base model's transformers config."""
        from transformers import AutoConfig

        try:
            return AutoConfig.from_pretrained(self.base, trust_remote_code=False)
        except ValueError:
            raise UserError(f"model: transformers does not know the architecture in {self.base}.") from None

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.base

    @property
    def window(self) -> int | None:
        """The sliding window, if a layer has one. Within it, attention is the ordinary causal kind."""
        sliding = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        return getattr(self.config, "sliding_window", None) if sliding else None

    @property
    def context_length(self) -> int:
        return min(filter(None, [self.config.max_position_embeddings, self.window]))

    def load(self, dtype: Any, device_map: Any) -> Any:
        """The base model, without the adapter."""
        import transformers

        self.fetch_weights()
        transformers.logging.disable_progress_bar()
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            self.base,
            dtype=dtype,
            device_map=device_map,
            attn_implementation="sdpa",  # config.json could name a kernel on the Hub, which would be fetched and run
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):  # transformers has filled them with random numbers
            raise UserError(f"model: {self.base_name} lacks {len(missing)} weights, such as {missing[0]}.")
        return model

    def fetch_weights(self) -> list[Path]:
        """The base model's weight files, downloaded if need be."""
        found = sorted(_folder(self.base_name, [*_SMALL_FILES, "model*.safetensors"]).glob("model*.safetensors"))
        if not found:
            raise UserError(f"model: {self.base_name} has no model*.safetensors. Save it with `save_pretrained`.")
        return found

    def check_trainable(self) -> None:
        config = self.config
        family = family_of(config.model_type)
        unsupported = {
            f"the `{config.hidden_act}` activation": config.hidden_act != family.activation,
            "`mlp_bias`": getattr(config, "mlp_bias", False),
            "quantised weights": getattr(config, "quantization_config", None),
            "RoPE that changes with the batch's length": config.rope_parameters["rope_type"] in ("dynamic", "longrope"),
        }
        for feature, present in unsupported.items():
            if present:
                raise UserError(f"model: {self.base_name} uses {feature}, which is not supported. Use another model.")

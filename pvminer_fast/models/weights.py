"""A model's frozen weights: the base's, with any whole embeddings that its adapter brings in their place."""

from collections.abc import Iterator
from typing import Any

import transformers
from safetensors.torch import load_file
from torch import Tensor

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import family_of
from pvminer_fast.models.peft_files import ADAPTER_WEIGHTS, PREFIX, is_embedding
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.support import weight_files


def saved_embeddings(source: ModelSource) -> dict[str, Tensor]:
    """Under their names in the adapter's file."""
    saved = load_file(source.adapter / ADAPTER_WEIGHTS) if source.adapter and source.changed_settings else {}
    return {name: tensor for name, tensor in saved.items() if is_embedding(name)}


def shards(source: ModelSource) -> Iterator[dict[str, Tensor]]:
    """Each file's tensors, which are mapped from the disk and not read until they are used."""
    family, files = family_of(source.config.model_type), weight_files(source)
    embedding, head = f"{family.embedding}.weight", f"{family.head}.weight"
    own = {name.removeprefix(PREFIX): tensor for name, tensor in saved_embeddings(source).items()}
    own, stored = {name: own[name] for name in (embedding, head) if name in own}, set[str]().union(*files.values())
    if own and source.config.tie_word_embeddings:
        own = dict.fromkeys((embedding, head), next(iter(own.values())))
    for path in files:
        tensors = load_file(path)
        if own and embedding in tensors and head not in stored and not source.config.tie_word_embeddings:
            tensors[head] = tensors[embedding]  # the adapter unties them
        for name in tensors.keys() & {embedding, head} if own else ():
            tensors[name] = own.get(name, tensors[name]).clone()
        yield tensors


def load_base(source: ModelSource, dtype: Any, device_map: Any) -> Any:
    """The transformers model, without LoRA."""
    weight_files(source)
    transformers.logging.disable_progress_bar()
    origin: dict[str, Any] = {"pretrained_model_name_or_path": source.base, "use_safetensors": True}
    if source.changed_settings:
        state = {name: tensor for tensors in shards(source) for name, tensor in tensors.items()}
        origin = {"pretrained_model_name_or_path": None, "config": source.config, "state_dict": state}
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(source.config)].from_pretrained(
        dtype=dtype,
        device_map=device_map,
        attn_implementation="sdpa",  # config.json could name a kernel on the Hub, which would be fetched and run
        output_loading_info=True,
        **origin,
    )
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with random numbers
        raise UserError(f"model: {source.base_name} lacks {len(missing)} weights, such as {missing[0]}.")
    return model

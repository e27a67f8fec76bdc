"""A model's frozen weights: the base's, with any whole embeddings that its adapter brings in their place."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import transformers
from safetensors.torch import load_file
from torch import Tensor

from pvminer_fast.errors import UserError
from pvminer_fast.models import nf4
from pvminer_fast.models.families import family_of
from pvminer_fast.models.multimodal import MARK, RENAMES, text_name
from pvminer_fast.models.peft_files import ADAPTER_WEIGHTS, PREFIX, is_embedding
from pvminer_fast.models.source import ModelSource, is_mxfp4, short_rope_length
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


def text_shards(source: ModelSource) -> Iterator[dict[str, Tensor]]:
    """The same under the names of the model that we load."""
    return ({text_name(name): tensor for name, tensor in tensors.items()} for tensors in shards(source))


def as_the_base_is_stored(source: ModelSource, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A trained text model's weights under the base's names, beside the rest of a multimodal base."""
    if any(".experts.0." in name for names in weight_files(source).values() for name in names):
        state = dict(each for name, tensor in state.items() for each in _one_for_each_expert(name, tensor))
    if not getattr(source.config, MARK, None):
        return state
    head = f"{family_of(source.config.model_type).head}.weight"
    stored = ((name, text_name(name), tensor) for tensors in shards(source) for name, tensor in tensors.items())
    return {name: state.get(own, tensor) for name, own, tensor in stored if own in state or own != head}


def _one_for_each_expert(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    owner, _, weight = name.rpartition(".")
    if not owner.endswith(".experts"):
        yield name, tensor
        return
    parts = weight.removesuffix("_proj").split("_")  # gate and up, or down
    for number, stacked in enumerate(tensor):
        for part, own in zip(parts, stacked.chunk(len(parts)), strict=True):
            yield f"{owner}.{number}.{part}_proj.weight", own.clone()


@contextmanager
def _quietly() -> Iterator[None]:
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


def load_base(source: ModelSource, dtype: Any, device_map: Any) -> Any:
    """The transformers model, without LoRA."""
    weight_files(source)
    transformers.logging.disable_progress_bar()
    origin: dict[str, Any] = {"pretrained_model_name_or_path": source.base, "use_safetensors": True}
    if getattr(source.config, MARK, None):
        origin |= {"config": source.config, "key_mapping": RENAMES}
    if source.changed_settings:
        state = {name: tensor for tensors in shards(source) for name, tensor in tensors.items()}
        origin = {"pretrained_model_name_or_path": None, "config": source.config, "state_dict": state}
    if source.in_nf4 and not source.stored_in_nf4:
        origin["quantization_config"] = nf4.loading_settings(dtype, family_of(source.config.model_type))
    if is_mxfp4(source.settings):
        origin["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    with _quietly() if "key_mapping" in origin else nullcontext():  # it would list each vision weight as unexpected
        model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(source.config)].from_pretrained(
            dtype=dtype,
            device_map=device_map,
            attn_implementation="eager",  # config.json could name a kernel on the Hub, which would be fetched and run
            output_loading_info=True,
            **origin,
        )
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with random numbers
        raise UserError(f"model: {source.base_name} lacks {len(missing)} weights, such as {missing[0]}.")
    nf4.prepare(model, dtype)
    return with_fixed_rope(model)


def with_fixed_rope(model: Any) -> Any:
    """No row is long enough for LongRoPE to change its frequencies, and asking whether one is can wait for the GPU."""
    if short_rope_length(model.config):
        model.get_decoder().rotary_emb.rope_type = "default"
    return model

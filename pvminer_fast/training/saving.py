"""Saving the trained adapter or model."""

from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict

from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.files.storage import atomic
from pvminer_fast.training import ranks
from pvminer_fast.training.trainer import Trainer


def save_output(trainer: Trainer, folder: Path, tokenizer: ChatTokenizer) -> None:
    """A PEFT adapter in fp32, or a transformers model in the training precision, with the tokenizer."""
    layout, state = trainer.setup.adapter, {}
    for name in trainer.engine.parameters:
        weight = trainer.engine.whole(name)
        if ranks.rank() == 0:
            state[name] = weight.to("cpu", weight.dtype if layout else trainer.setup.dtype)

    def write() -> None:
        with atomic(folder) as partial:
            if layout:
                layout.save(state["adapter"], partial, tokenizer.source.base_name)
            else:
                _save_model(trainer.model, state, partial, tokenizer.stop_ids)
            tokenizer.tokenizer.save_pretrained(partial)

    ranks.on_first(write)


def _save_model(model: Any, state: dict[str, Any], folder: Path, stop_ids: list[int]) -> None:
    """Not `save_pretrained`, which would wait for the other ranks."""
    model.config.save_pretrained(folder)
    model.generation_config.eos_token_id = stop_ids
    model.generation_config.to_json_file(folder / "generation_config.json")
    save_torch_state_dict(state, folder, metadata={"format": "pt"})

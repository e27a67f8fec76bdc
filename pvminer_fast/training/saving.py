"""Saving the trained adapter or model."""

from pathlib import Path

from huggingface_hub import save_torch_state_dict

from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.files.storage import atomic
from pvminer_fast.models.portable import write_settings
from pvminer_fast.models.record import ModelRecord
from pvminer_fast.models.weights import as_the_base_is_stored
from pvminer_fast.training import ranks
from pvminer_fast.training.trainer import Trainer


def save_output(trainer: Trainer, tokenizer: ChatTokenizer, record: ModelRecord, folder: Path) -> None:
    """A PEFT adapter in fp32, or a transformers model in the training precision, with the tokenizer."""
    layout, state = trainer.setup.adapter, {}
    for name in trainer.engine.parameters:
        weight = trainer.engine.whole(name)
        if ranks.rank() == 0:
            state[name] = weight.to("cpu", weight.dtype if layout else trainer.setup.dtype)

    def write() -> None:
        with atomic(folder) as partial:
            if layout:
                layout.save(state["adapter"], partial, tokenizer.source)
                tokenizer.tokenizer.save_pretrained(partial)
            else:
                partial.mkdir()  # not `save_pretrained`, which would wait for the other ranks
                stored = trainer.model.state_dict().keys()
                buffers = {name: buffer.cpu() for name, buffer in trainer.model.named_buffers() if name in stored}
                weights = as_the_base_is_stored(tokenizer.source, state | buffers)
                save_torch_state_dict(weights, partial, metadata={"format": "pt"})
                write_settings(partial, tokenizer, trainer.setup.dtype)
            record.write(partial)

    ranks.on_first(write)

"""Whole steps of Unsloth, which rewrites TRL's DPOTrainer and the model when it is imported."""

# ruff: noqa: I001 (Unsloth comes first)
from unsloth import FastLanguageModel

from pathlib import Path
from typing import Any

from benchmarks.harness import device
from benchmarks.cases import models
from benchmarks.cases.peer_steps import Peer
from benchmarks.cases.peer_steps import measure_peer
from benchmarks.harness.recorder import Recorder
from pvminer_fast.models.shapes import ModelShape


def unsloth_steps(recorder: Recorder, **arguments: Any) -> None:
    def load(shape: ModelShape, folder: str) -> Peer:
        saved = Path(folder, "model")
        models.save_model(shape, recorder.dtype, saved)
        device.release()
        model, _ = FastLanguageModel.from_pretrained(
            str(saved),
            max_seq_length=8192,
            dtype=recorder.dtype,
            load_in_4bit=False,
            fix_tokenizer=False,
            use_gradient_checkpointing=False,
            device_map={"": device.DEVICE.index},
        )
        model = FastLanguageModel.get_peft_model(
            model,
            r=models.LORA_RANK,
            lora_alpha=models.LORA_ALPHA,
            target_modules=models.TARGET_MODULES,
            use_gradient_checkpointing=False,
        )
        return Peer(model, shape, recorder.precision == "bf16", folder)

    measure_peer(recorder, "unsloth", load, **arguments)

"""The models and workloads that cases name: the paper's, and small ones for a CPU."""

from dataclasses import replace

from pvminer_fast.models import named
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.planning import workloads
from pvminer_fast.planning.workloads import Workload

MODELS = named.MODELS | {
    # Two of SmolLM2-135M's 30 layers with 2/30 of its vocabulary, so that the head keeps its share of the work.
    "smollm2-135m-slice": ModelShape(2, 576, 1536, 9, 3, 64, 3277, tied=True, qkv_bias=False),
    # Likewise, with a layer of each type. Qwen3.5's are those of its 0.8B model.
    "medgemma-4b-slice": replace(
        named.NAMED_MODELS["medgemma-4b"], layers=2, vocabulary=15_424, pattern="sf", wrapped_in=None
    ),
    "phi-4-mini-slice": replace(named.NAMED_MODELS["phi-4-mini"], layers=2, vocabulary=12_504),
    "qwen3.5-0.8b-slice": ModelShape(
        4, 1024, 3584, 8, 2, 256, 41_387, tied=True, qkv_bias=False, model_type="qwen3_5_text", pattern="rrrf",
        changes={"linear_num_value_heads": 16},
    ),
    # Qwen2.5-1.5B's depth with next to no arithmetic: what is left is the cost of the loop.
    "narrow": ModelShape(28, 32, 64, 2, 1, 16, 512, tied=True, qkv_bias=True, model_type="qwen2"),
    "tiny": ModelShape(2, 32, 64, 2, 1, 16, 512, tied=False, qkv_bias=True, model_type="qwen2"),
}  # fmt: skip

WORKLOADS = workloads.WORKLOADS | {
    # Four pairs as separate sequences and five as trees are both 5,120 tokens.
    "even": Workload(instruction=0, message=256, examples=5, triples=False, answer=384, variation=0),
    "one-pair": Workload(instruction=3300, message=50, examples=1, negatives=1),
    "tiny": Workload(instruction=64, message=8, examples=2),
    "tiny-shared": Workload(instruction=16, message=4, examples=1, triples=False, answer=6),
    "tiny-chat": Workload(instruction=0, message=8, examples=2, triples=False, answer=12),
}

# Distinct steps' worth of data. Ours reshuffles them every epoch; a peer sees the same batches again.
DATA_STEPS = 2


def model_shape(model: str, layers: int | None = None) -> ModelShape:
    return replace(MODELS[model], layers=layers) if layers else MODELS[model]

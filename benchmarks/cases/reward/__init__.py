"""Whole steps of learning from samples, the sampling included: ours, and TRL's `GRPOTrainer`."""

from statistics import mean

from benchmarks.cases.setups import MODELS, WORKLOADS
from pvminer_fast.planning.workloads import make_examples

SAMPLES = 8


def answer_tokens(model: str, workload: str) -> int:
    """The length of every sample that a model with random weights really draws: a gold answer's mean."""
    examples = make_examples(WORKLOADS[workload], MODELS[model].vocabulary, 256)
    return round(mean(len(example.answers[0].ids) for example in examples))

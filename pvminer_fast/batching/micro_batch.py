"""Everything that the model and the objective need of the examples that run together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from pvminer_fast.batching.edges import Edges, Side, build_edges, join
from pvminer_fast.batching.roles import Role
from pvminer_fast.batching.sharing import Part
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.batching.tree import common_length
from pvminer_fast.config import ObjectiveConfig

ReferenceLogprobs = Mapping[TokenizedExample, Sequence[np.ndarray]]  # for each answer, each token's log-prob


@dataclass(frozen=True)
class MicroBatch:
    """Sides alternate chosen, rejected, pair after pair. Without pairs, each answer is a side alone."""

    edges: Edges
    role_weights: np.ndarray  # w, parallel to `edges.rows`
    gate_weights: np.ndarray  # v, likewise
    reference: np.ndarray  # sum w m, for each side
    weight_sums: np.ndarray  # sum w
    lengths: np.ndarray  # of the whole answer
    class_weights: np.ndarray  # of a sample, its advantage


@cache
def _weight_tables(objective: ObjectiveConfig) -> tuple[np.ndarray, np.ndarray]:
    """w and v for each combination of role bits. A token with two roles takes the heavier."""
    weights = objective.weights
    of_role = {Role.CODE: weights.code, Role.SUB_CODE: weights.sub_code, Role.SPAN: weights.span}
    values = [max(of_role[role] for role in Role(bits)) for bits in range(1, 8)]
    return np.array([weights.scaffold, *values]), np.array([objective.gate_scaffold, *values])


def build_micro_batch(
    examples: Sequence[TokenizedExample],
    objective: ObjectiveConfig,
    reference: ReferenceLogprobs | None = None,
    class_weights: Mapping[TokenizedExample, float] | None = None,
    part: Part | None = None,
) -> MicroBatch:
    role_table, gate_table = _weight_tables(objective)
    sides, role_weights, gate_weights, per_side = [], [], [], []
    for example in examples:
        prompt, answers = example.prompt, example.answers
        places = range(len(example.advantages) or 1)
        groups = [(0, other) for other in range(1, len(answers))] if objective.uses_pairs else [(at,) for at in places]
        for group in groups:
            divergence = common_length(answers[group[0]].ids, answers[group[-1]].ids)
            for rejected, index in enumerate(group):
                ids, roles = answers[index]
                weights = role_table[roles]
                if divergence < len(ids):
                    weights[divergence] = max(weights[divergence], objective.weights.divergence)
                scored = np.flatnonzero(weights) if rejected else np.arange(len(ids))
                sides.append(Side(prompt, ids, scored))
                role_weights.append(weights[scored])
                gate_weights.append(np.zeros(len(scored)) if rejected else gate_table[roles])
                weighted_reference = weights @ reference[example][index] if reference else 0.0
                class_weight = class_weights[example] if class_weights else 1.0
                scale = example.advantages[index] if example.advantages else class_weight
                per_side.append((weighted_reference, weights.sum(), len(ids), scale))
    columns = np.array(per_side, np.float32).reshape(-1, 4).T.copy()
    return MicroBatch(
        build_edges(sides, part), join(role_weights, np.float32), join(gate_weights, np.float32), *columns
    )

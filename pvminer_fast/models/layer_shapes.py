"""The sizes of each layer of a decoder, from its family's row and its config. Nothing here imports torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pvminer_fast.models.families import Family, Group

if TYPE_CHECKING:
    from pvminer_fast.models.shapes import ModelShape

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"  # as `layer_types` names them


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    window: int | None


class Recurrence(NamedTuple):
    """Of a gated DeltaNet."""

    key_heads: int
    key_size: int
    heads: int
    value_size: int
    convolution: int

    @property
    def channels(self) -> int:
        """Of the queries, keys and values, which go through the convolution."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def stored(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of what a sequence carries from token to token: the convolution's tail, and the state."""
        return (self.convolution - 1, self.channels), (self.heads, self.key_size, self.value_size)


@dataclass
class LayerShape:
    """Widths are values for each token."""

    attention: Attention | None = None
    recurrence: Recurrence | None = None
    projections: dict[str, tuple[int, int]] = field(default_factory=dict)  # those that LoRA adapts: inputs, outputs
    mlp: int = 0
    experts: int = 0  # their parameters
    multiplied: int = 0  # the weights beside the projections that a token is multiplied by
    others: int = 0  # the parameters that are neither the projections' weights nor the experts'
    shared_width: int = 0  # what later tokens need of a token: its keys and values, or the recurrence's inputs
    other_width: int = 0  # what backward keeps beside attention's and the MLP's values
    trained_width: int = 0  # what it keeps too when all weights are trained
    routed_width: int = 0  # the copies of a token that go to its experts

    @property
    def query_width(self) -> int:
        return self.attention.heads * self.attention.head_size if self.attention else 0

    def project(self, group: Group, inputs: int, outputs: list[int]) -> None:
        """A projection that stands for several has all their outputs. One without outputs is absent."""
        widths = zip(group, outputs if len(group) > 1 else [sum(outputs)], strict=True)
        self.projections |= {name: (inputs, width) for name, width in widths if width}


def layer_shapes(shape: "ModelShape") -> Iterator[LayerShape]:
    family, own = shape.family, shape.own
    for index, kind in enumerate(shape.layer_types):
        layer = LayerShape(others=family.norms * shape.hidden)
        layer.other_width = layer.trained_width = (family.norms - 2) * shape.hidden
        borrows = index >= shape.layers - own.get("num_kv_shared_layers", 0)  # an earlier layer's keys and values
        if kind == RECURRENT:
            _add_recurrence(layer, family, shape.hidden, own)
        else:
            _add_attention(layer, shape, kind, borrows)
        if family.mlp_in:
            layer.mlp = shape.mlp * (2 if borrows and own.get("use_double_wide_mlp") else 1)
            layer.project(family.mlp_in, shape.hidden, [layer.mlp, layer.mlp])
            layer.project(family.mlp_out, layer.mlp, [shape.hidden])
        if family.experts and own.get("enable_moe_block", True):
            _add_experts(layer, family, shape.hidden, own)
        if width := shape.layer_input:  # its share of the per-layer embedding's gate
            layer.multiplied += 3 * shape.hidden * width
            layer.others += 2 * shape.hidden * width + shape.hidden
            layer.other_width += 2 * shape.hidden + 4 * width
        yield layer


def _add_attention(layer: LayerShape, shape: "ModelShape", kind: str, borrows: bool) -> None:
    family, own = shape.family, shape.own if kind == FULL else {}
    size, kv_heads = (
        own.get("global_head_dim", shape.head_size),
        own.get("num_global_key_value_heads") or shape.kv_heads,
    )
    layer.attention = Attention(shape.heads, kv_heads, size, shape.window if kind == SLIDING else None)
    query, key = shape.heads * size, 0 if borrows else kv_heads * size
    outputs = [query * (1 + family.gated_queries), key, 0 if own.get("attention_k_eq_v") else key]
    layer.project(family.attention_in, shape.hidden, outputs)
    layer.project(family.attention_out, query, [shape.hidden])
    biases = shape.qkv_bias * (sum(outputs) + (0 if family.qkv_bias else shape.hidden))
    norms = {None: 0, "head": size * (1 if borrows else 2), "all heads": query + key}[family.qk_norm]
    layer.others += biases + norms + family.sinks * shape.heads
    layer.shared_width = 2 * kv_heads * size
    layer.other_width += bool(family.qk_norm) * (query + key) + family.gated_queries * 2 * query
    layer.trained_width += bool(family.qk_norm) * (query + key)


def _add_recurrence(layer: LayerShape, family: Family, hidden: int, own: Mapping[str, Any]) -> None:
    keys = "num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim"
    layer.recurrence = sizes = Recurrence(*(own[f"linear_{key}"] for key in keys))
    value = sizes.heads * sizes.value_size
    layer.project(family.recurrent_in, hidden, [sizes.channels, value, sizes.heads, sizes.heads])
    layer.project(family.recurrent_out, value, [hidden])
    layer.others += sizes.channels * sizes.convolution + 2 * sizes.heads + sizes.value_size
    layer.shared_width = sizes.channels + 2 * sizes.heads
    layer.other_width += 2 * value


def _add_experts(layer: LayerShape, family: Family, hidden: int, own: Mapping[str, Any]) -> None:
    assert family.experts
    count, active, width = (own[key] for key in family.experts[:3])
    common, (of_hidden, of_count) = own.get("shared_expert_intermediate_size", 0), family.experts.vectors
    layer.experts = count * (3 * hidden * width + family.experts.biases * (2 * width + hidden))
    layer.multiplied += hidden * (count + 3 * (active * width + common))
    layer.others += hidden * (count + of_hidden + 3 * common) + count * (of_count + family.experts.biases)
    layer.routed_width = active * hidden
    layer.other_width += 2 * layer.routed_width + active * family.experts.kept * width + count
    layer.other_width += 3 * common + hidden * bool(common)
    layer.trained_width += layer.routed_width + active * width + common

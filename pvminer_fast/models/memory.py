"""One rank's device memory in training, and the micro-batch size and recomputation that it allows. No torch here."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple, Self

from pvminer_fast.config import Config
from pvminer_fast.config.zero import zero_settings
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels import sizes

HEAD_SCRATCH = sizes.HEAD_SCRATCH + 8 * 2**20  # with the head's small buffers
USABLE_SHARE = 0.9  # of free memory; the rest is for the allocator's gaps and the libraries' workspaces
WHOLE_WEIGHTS_SHARE = 0.35  # weights that take more of a device than this are sharded
_WHOLE_TO_SAMPLE = 0.7  # likewise for an objective that samples, which sharded weights cannot do
SAMPLING_SHARE = 0.1  # the most that samples' keys and values take of a device, unless one message needs more
LARGEST_MICRO_BATCH = 65_536
ROOM_BESIDE_COPY = 8192  # tokens of a micro-batch that must still fit, for a node to keep its own copy of the weights
NF4_BYTES = 1 / 2 + (1 + 4 / 256) / 64  # a value, with a byte for the scale of each 64 and a scale for 256 of those
SUB_GROUP = 200_000_000  # parameters that the optimizer updates at once
# PyTorch's attention takes its queries in runs, each with a copy of their ancestors' keys and values. Under a long
# instruction that comes to about this many copies a token.
KEY_COPIES = 8


class Batch(NamedTuple):
    """What memory depends on, of one pass through the model."""

    tokens: float
    rows: float  # of the head
    unread: float = 0  # tokens that leave the last layer early
    copies: float = KEY_COPIES
    read_copies: float = 0  # the same in the last layer, where some tokens are unread

    @classmethod
    def worst(cls, tokens: float) -> Self:
        return cls(tokens, tokens)


@cache
def recurrence_bytes(shape: ModelShape, trained: bool = False) -> float:
    """What a token takes in fp32 while one layer's gated delta rule and its backward run. The factors are counted."""
    if not (own := next((layer.recurrence for layer in shape.stack if layer.recurrence), None)):
        return 0
    chunk = sizes.CHUNK_SIZES[-1]
    in_a_head = 9 * (own.key_size + own.value_size) + 8 * chunk + 4 * own.key_size * own.value_size / chunk
    return 4 * (own.heads * in_a_head + own.channels * (3.5 + trained * (own.convolution - 1)))


@dataclass(frozen=True)
class MemoryModel:
    """All results are in bytes."""

    shape: ModelShape
    lora_rank: int | None  # None trains every weight
    ranks: int = 1
    width: int = 2  # bytes of a weight or activation
    shard_weights: bool = False
    offload: Literal["none", "optimizer", "all"] = "none"
    fused: bool = True  # the Triton kernels; PyTorch's keep more for backward
    gather_ranks: int = 0  # if not 0, each group of so many ranks shards a second copy of the weights, and gathers that
    nf4: bool = False  # the layers' frozen weights

    @property
    def trainable(self) -> int:
        return self.shape.lora_parameters(self.lora_rank) if self.lora_rank else self.shape.parameters

    def placed(self, config: Config, memory: float, per_node: int | None = None) -> Self:
        """With the config's offload, and the `auto` of where weights live resolved for a device with `memory` free."""
        training, zero = config.training, config.deepspeed.get("zero_optimization", {})
        sharded = False if self.nf4 else training.shard_weights
        if sharded == "auto":
            share = _WHOLE_TO_SAMPLE if config.objective.uses_samples else WHOLE_WEIGHTS_SHARE
            large = self.ranks > 1 and self.shape.parameters * self.width > share * memory
            sharded = large or any(key.startswith(("stage3_", "offload_param")) for key in zero)
        model = replace(self, shard_weights=sharded or training.offload == "all", offload=training.offload)
        if (group := zero_settings(config.deepspeed).get("zero_hpz_partition_size")) is not None:
            return replace(model, gather_ranks=group if 1 < group < self.ranks else 0)
        if (
            not (sharded and per_node and 1 < per_node < self.ranks)
            or training.offload == "all"
            or "offload_param" in zero
        ):
            return model
        within_node, given = replace(model, gather_ranks=per_node), training.tokens_per_micro_batch
        room = within_node.capacity(memory, 0 if training.recompute is False else self.shape.layers)
        return within_node if room >= max(ROOM_BESIDE_COPY, 0 if given == "auto" else given) else model

    def weights(self) -> float:
        """The model's own weights, with those that are gathered at any one time."""
        shape = self.shape
        whole = shape.parameters * self.width
        if self.nf4:  # with the largest of them dequantised
            largest = max(inputs * outputs for inputs, outputs in shape.projections.values())
            return whole - shape.layers * shape.projection_parameters * (self.width - NF4_BYTES) + largest * self.width
        shard = 0 if self.offload == "all" else whole / self.ranks
        if self.ranks == 1 and shard:
            return whole
        if self.gather_ranks and shard:
            shard += whole / self.gather_ranks
        if self.shard_weights:
            return shard + self.width * (shape.head_parameters + 2 * shape.layer_parameters)
        return whole if self.lora_rank else whole + shard

    def optimizer(self) -> float:
        """fp32 master weights, gradients and Adam's moments, and the adapter's working copies."""
        states = 0 if self.offload != "none" else 16 * self.trainable / self.ranks
        if self.lora_rank:
            return states + self.width * self.trainable * (2 + 1 / self.ranks)
        # In fp32 the shard of a weight is its own master copy.
        return states * (0.75 if self.width == 4 else 1) + 4 * self.shape.layer_parameters

    def layer_activations(self, key_copies: float = KEY_COPIES) -> float:
        """What one token leaves in one layer for backward."""
        shape = self.shape
        saved = 4 * shape.hidden + 2 * shape.query_width + shape.shared_width + 2 * shape.mlp_width + shape.other_width
        saved += 7 * self.lora_rank if self.lora_rank else shape.mlp_width + shape.trained_width
        if not self.fused:
            saved += shape.query_width + 2 * key_copies * shape.kv_width
            saved += 0 if self.lora_rank else 2 * shape.hidden + shape.mlp_width
        return saved * self.width + 4 * shape.heads

    def shared_keys(self, tokens: int, held: bool, recomputed: int = 0, passes: int | None = None) -> float:
        """What so many shared tokens take: in each layer their keys and values, and the copy that attention keeps.

        Each of the `passes` in memory has such a copy. With a `held` one, the gradients wait for it in fp32.
        """
        layers = self.shape.layers
        copies = (passes or 1 + held) * min(layers, layers - recomputed + 1)
        in_transit = 1.5 * (self.width + 4)  # the padded slices of one layer, and their gradients
        return tokens * self.shape.shared_width * ((layers + copies) * self.width + layers * 4 * held + in_transit)

    def _in_last_layer(self, batch: Batch) -> float:
        if not batch.unread:
            return batch.tokens * self.layer_activations(batch.copies)
        up_to_keys = (3 * self.shape.hidden + self.shape.shared_width) * self.width
        return (batch.tokens - batch.unread) * self.layer_activations(batch.read_copies) + batch.unread * up_to_keys

    def kept(self, batch: Batch, recomputed: int) -> float:
        """What a forward pass leaves for backward."""
        shape, width, tokens = self.shape, self.width, batch.tokens
        kept = tokens * ((recomputed + 2) * shape.hidden + 3 * shape.layers * shape.layer_input) * width
        if recomputed < shape.layers:
            kept += tokens * (shape.layers - recomputed - 1) * self.layer_activations(batch.copies)
            kept += self._in_last_layer(batch)
        if self.shard_weights and self.ranks > 1:  # backward has a view of the experts, which keeps them gathered
            kept += (shape.layers - recomputed) * shape.expert_parameters * width
        if not self.fused:  # the masks of all layers but the last, and those of the last
            copied = tokens * batch.copies + (tokens - batch.unread) * batch.read_copies
            kept += copied * sizes.ATTENTION_RUN * (shape.heads // shape.kv_heads) * width
        return kept

    def activations(self, batch: Batch, recomputed: int = 0) -> float:
        """At the peak of a pass, which is in the head or in a late layer's backward.

        The `recomputed` layers keep only their input.
        """
        shape, width, tokens, rows = self.shape, self.width, batch.tokens, batch.rows
        layer = self.layer_activations(batch.copies)
        passing = 2 * (shape.widest_mlp + shape.routed_width + shape.hidden) * width
        if recomputed == shape.layers:
            above_the_mean = 2 * (shape.widest_mlp - shape.mlp_width) + 4 * (shape.widest_query - shape.query_width)
            # Its input is among those kept, and the last norm has let go of two more.
            in_layer = tokens * (passing + layer + (above_the_mean - 3 * shape.hidden) * width)
        else:  # the last layer's backward, or that of the one before it, when the last has let go
            earlier = tokens * passing - self._in_last_layer(batch) if shape.layers > 1 else 0
            in_layer = max((tokens - batch.unread) * passing, earlier)
        in_layer += tokens * max(0, recurrence_bytes(shape, not self.lora_rank) - passing)  # which is over by then
        if not self.fused and (shape.family.sinks or shape.family.attention_cap):  # a run's scores, in fp32
            in_layer += 4 * 4 * tokens * shape.heads * sizes.ATTENTION_RUN
        if self.lora_rank and not self.fused:  # the activation's temporaries, for one run of rows
            in_layer += 3 * min(tokens * shape.mlp, sizes.CPU_RUN) * width
        logits = min(rows * shape.vocabulary, HEAD_SCRATCH / width if self.fused else sizes.SCRATCH_LOGITS)
        in_head = rows * shape.hidden * (4 + 2 * width) + logits * (width if self.fused or width == 4 else width + 4)
        if self.shard_weights and self.ranks > 1:  # gathering a weight takes twice its size for a moment
            in_head += shape.head_parameters * width
        if not self.lora_rank:  # the head's gradient, and its fp32 copy for the other ranks
            in_head += shape.head_parameters * (width + (4 if width == 2 else 0))
            in_layer += shape.head_parameters * width * shape.tied
        return self.kept(batch, recomputed) + max(in_layer, in_head)

    def peak(self, batch: Batch, recomputed: int = 0, beside: float = 0) -> float:
        """`beside` is what else the step keeps: the shared keys, and a held pass."""
        in_update = 4 * min(self.trainable / self.ranks, SUB_GROUP) if self.offload == "none" else 0
        return self.weights() + self.optimizer() + max(self.activations(batch, recomputed) + beside, in_update)

    def capacity(self, memory: float, recomputed: int) -> int:
        """The most tokens that a micro-batch can have, on a device with `memory` free before anything is loaded."""
        fixed = self.peak(Batch.worst(0), recomputed)  # has no scratch yet, which grows faster than the chord below
        per_token = (self.peak(Batch.worst(LARGEST_MICRO_BATCH), recomputed) - fixed) / LARGEST_MICRO_BATCH
        room = USABLE_SHARE * memory - fixed - HEAD_SCRATCH
        return int(min(max(0, room / per_token), LARGEST_MICRO_BATCH))

    def recomputed_layers(self, memory: float, tokens: int, recompute: bool | Literal["auto"] = "auto") -> int:
        """With `auto`, as few as let the micro-batch fit."""
        layers = self.shape.layers
        if recompute != "auto":
            return layers if recompute else 0
        return bisect_left(range(layers), tokens, key=partial(self.capacity, memory))

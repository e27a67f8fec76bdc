"""How long a step takes: the slower of the GPU and the host that feeds it, and the traffic that they do not hide."""

from dataclasses import dataclass
from typing import NamedTuple

from pvminer_fast.costs.hardware import Cluster
from pvminer_fast.costs.traffic import ALONE, Exchange, step_traffic
from pvminer_fast.costs.work import Work
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.shapes import ModelShape

HIDDEN_SHARE = 0.5  # assumed: of the shorter of computing and gathering sharded weights, what the longer one hides
FP32_SLOWDOWN = 15  # exact fp32 products cannot use tensor cores
HOST_BOUND = 8e11  # tokens x a layer's weights, below which a Hopper GPU ends a layer before Python has launched it
# The host's time where CUDA graphs replay the layers, as so many passes through a layer without them. Both are
# estimates from the `host` benchmark.
AROUND_LAYERS = 5  # for the head, the loss and ZeRO-3's hooks, in each pass
PAUSE = 0.03  # for one collective, and the next piece of the graph


def host_bound(shape: ModelShape, tokens: float) -> bool:
    """Whether a CUDA graph is worth recording."""
    return tokens * shape.layer_parameters < HOST_BOUND


@dataclass(frozen=True)
class Load:
    """One rank's part of a step."""

    model: MemoryModel
    work: Work
    passes: float  # its micro-batches, and the held pass if there is one
    recomputed: float  # layers, as a mean over the tokens
    exchange: Exchange = ALONE
    graphs: bool = True  # whether the config allows CUDA graphs


class StepTime(NamedTuple):
    gpu: float
    host: float  # only the time in which the GPU waits for it
    communication: float  # only what computing does not hide

    @property
    def compute(self) -> float:
        return self.gpu + self.host

    @property
    def total(self) -> float:
        return sum(self)

    @property
    def bound(self) -> str:
        """The name of its largest part."""
        return max(zip(self, self._fields, strict=True))[1]


class Speed(NamedTuple):
    """What the data sheets do not say. The defaults are assumptions, which `calibration` moves to fit results."""

    products: float = 1.6  # times as long as at the data sheet's rate
    attention: float = 2.8  # likewise
    memory: float = 2.0  # times as long as one trip of every activation and optimizer state through memory
    traffic: float = 1.0  # times as long as `Traffic.seconds`
    host: float = 3e-3  # seconds to launch one pass through one layer, unless a CUDA graph replays it
    fixed: float = 1e-2  # seconds of a step in which the GPU waits for the host

    def step(self, load: Load, cluster: Cluster) -> StepTime:
        model, work = load.model, load.work
        again = load.recomputed / model.shape.layers
        projections, attention, head = work.training_flops(model.shape, model.lora_rank)
        forward = work.forward_flops(model.shape, model.lora_rank)
        flops = projections + again * forward[0], attention + again * forward[1], head
        gpu = self._on_gpu(load, cluster, flops, 2 + again, model.optimizer())
        replayed = load.graphs and model.lora_rank and not (model.shard_weights or again or load.exchange.held)
        pauses = 2 * model.shape.layers * PAUSE * (load.exchange.team > 1)
        launching = self.host * AROUND_LAYERS * load.passes
        launching += self.host * pauses if replayed else self._on_host(load, 2 + again)
        host = self.fixed + max(0, launching - gpu)
        *zero, keys, key_gradients = (flow.seconds(cluster) for flow in step_traffic(model, load.passes, load.exchange))
        return self._with_traffic(gpu, host, sum(zero), keys + key_gradients, model)

    def reference(self, load: Load, cluster: Cluster) -> StepTime:
        """The same examples, forward only."""
        model = load.model
        gpu = self._on_gpu(load, cluster, load.work.forward_flops(model.shape, model.lora_rank), 1, 0)
        far, near, _, keys, _ = (flow.seconds(cluster) for flow in step_traffic(model, load.passes, load.exchange))
        weights = (far + near) / 2 if model.shard_weights else 0
        return self._with_traffic(gpu, max(0, self._on_host(load, 1) - gpu), weights, keys, model)

    def sampling(self, load: Load, cluster: Cluster, passes: float) -> float:
        """The same tokens, forward only, in so many passes that each read all the weights."""
        model = load.model
        reading = self.memory * model.width * model.shape.parameters / (cluster.gpu.bandwidth_gbs * 1e9)
        flops = load.work.forward_flops(model.shape, model.lora_rank)
        return self._on_gpu(load, cluster, flops, 1, 0) + passes * reading

    def _on_gpu(self, load: Load, cluster: Cluster, flops: tuple[float, ...], passes: float, states: float) -> float:
        model, layers, (projections, attention, head) = load.model, load.model.shape.layers, flops
        rate = cluster.gpu.tflops * 1e12 / (1 if model.width == 2 else FP32_SLOWDOWN)
        moved = 2 * (passes * load.work.tokens * layers * model.layer_activations() + states)  # written, then read
        if model.nf4:  # each pass writes the dequantised weights
            moved += model.width * passes * load.passes * layers * model.shape.projection_parameters
        arithmetic = (self.products * (projections + head) + self.attention * attention) / rate
        return arithmetic + self.memory * moved / (cluster.gpu.bandwidth_gbs * 1e9)

    def _on_host(self, load: Load, passes: float) -> float:
        return self.host * passes * load.model.shape.layers * load.passes

    def _with_traffic(self, gpu: float, host: float, zero: float, keys: float, model: MemoryModel) -> StepTime:
        """A layer's attention waits for the keys, so nothing hides them."""
        zero *= self.traffic
        hidden = HIDDEN_SHARE * min(gpu + host, zero) * model.shard_weights
        return StepTime(gpu, host, zero - hidden + self.traffic * keys)

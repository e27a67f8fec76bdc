"""How long a step takes: the slower of the GPU and the host that feeds it, and the traffic that they do not hide."""

from dataclasses import dataclass
from typing import NamedTuple

from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.planning.hardware import Cluster
from pvminer_fast.planning.traffic import step_traffic
from pvminer_fast.planning.work import Work

HIDDEN_SHARE = 0.5  # assumed: of the shorter of computing and gathering sharded weights, what the longer one hides
FP32_SLOWDOWN = 15  # exact fp32 products cannot use tensor cores


@dataclass(frozen=True)
class Load:
    """One rank's part of a step."""

    model: MemoryModel
    work: Work
    micro_batches: float
    recomputed: float  # layers, as a mean over the tokens


class StepTime(NamedTuple):
    compute: float
    communication: float  # only what computing does not hide

    @property
    def total(self) -> float:
        return self.compute + self.communication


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
        compute = self._on_gpu(load, cluster, flops, 2 + again, model.optimizer())
        replayed = model.lora_rank and not model.shard_weights and not again
        compute = self.fixed + max(compute, 0 if replayed else self._on_host(load, 2 + again))
        return self._with_traffic(compute, step_traffic(model, load.micro_batches).seconds(cluster), model)

    def reference(self, load: Load, cluster: Cluster) -> StepTime:
        """The same examples, forward only."""
        model = load.model
        flops = load.work.forward_flops(model.shape, model.lora_rank)
        compute = max(self._on_gpu(load, cluster, flops, 1, 0), self._on_host(load, 1))
        gathered = step_traffic(model, load.micro_batches).gathered / 2 if model.shard_weights else 0
        return self._with_traffic(compute, gathered / cluster.ring_rate, model)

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
        arithmetic = (self.products * (projections + head) + self.attention * attention) / rate
        return arithmetic + self.memory * moved / (cluster.gpu.bandwidth_gbs * 1e9)

    def _on_host(self, load: Load, passes: float) -> float:
        return self.host * passes * load.model.shape.layers * load.micro_batches

    def _with_traffic(self, compute: float, seconds: float, model: MemoryModel) -> StepTime:
        seconds *= self.traffic
        return StepTime(compute, seconds - HIDDEN_SHARE * min(compute, seconds) * model.shard_weights)

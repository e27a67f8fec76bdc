"""Which kernels a job uses, and the start-up probe that they must pass on its device, precision and shapes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from typing import Any, Literal

import torch
import triton

from pvminer_fast.errors import UserError
from pvminer_fast.models import liger
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels.attention import SHORTEST_TRUNK
from pvminer_kernels.attention.trunk import FLASH_ATTN, TrunkKernel
from pvminer_kernels.probe import Outcome, Probe, branching_tree
from pvminer_kernels.tiles import generation

log = logging.getLogger(__name__)
Implementation = Literal["triton", "torch"]
_passed: set[tuple[str, object]] = set()


@dataclass(frozen=True)
class Kernels:
    head: Implementation
    attention: Implementation
    layers: Implementation  # the LoRA MLP, and on a GPU what `liger.py` installs
    trunk: TrunkKernel | None = None

    def uses_liger(self, device: torch.device) -> bool:
        return self.layers == "triton" and device.type == "cuda"

    def describe(self, device: torch.device) -> str:
        trunk = f" with {self.trunk.name} on long trunks outside CUDA graphs" if self.trunk else ""
        layers = self.layers + (" with Liger" if self.uses_liger(device) else "")
        return f"head {self.head}, attention {self.attention}{trunk}, layers {layers}"


def checks(kernels: Kernels, probe: Probe, shape: ModelShape, rank: int | None) -> dict[str, Callable[[], Outcome]]:
    """At the model's own widths, so that training reuses what they compile."""
    found: dict[str, Callable[[], Outcome]] = {}
    if kernels.head == "triton":
        found["head"] = partial(probe.head, shape.hidden, trainable=rank is None, cap=shape.logit_cap)
        found["answer sums"] = probe.sums
    if kernels.attention == "triton":
        for name, (heads, options) in _attention_kinds(shape, 50).items():
            found[f"{name}tree attention"] = partial(_attention_check(probe, heads, 140), **options)
    if kernels.layers == "triton" and rank and shape.family.mlp_in:
        found["LoRA MLP"] = partial(probe.mlp, shape.mlp, rank, activation=shape.family.activation)
    if kernels.uses_liger(probe.device):
        found |= liger.checks(probe, shape, trainable=rank is None)
    return found


def flash_attn_check(probe: Probe, shape: ModelShape) -> Callable[[], Outcome] | None:
    """None where flash-attn 4 is absent or has no kernel. Only the check imports it, as a bad build fails on import."""
    if shape.head_size > 128 or shape.family.sinks or shape.family.attention_cap:
        return None
    if generation(probe.device) < 9 or probe.dtype == torch.float32 or not any(distributions(name="flash-attn-4")):
        return None
    return _attention_check(probe, (shape.heads, shape.kv_heads, shape.head_size), SHORTEST_TRUNK + 20, FLASH_ATTN)


def _attention_check(
    probe: Probe, heads: tuple[int, int, int], trunk: int, kernel: TrunkKernel | None = None
) -> Callable[..., Outcome]:
    """Part of the trunk has no queries, as where other ranks compute it."""
    ends = branching_tree(trunk, [70, 21])
    queries = torch.cat([torch.arange(30), torch.arange(trunk - 70, len(ends))])
    return partial(probe.attention, *heads, ends, kernel, queries)


def _attention_kinds(shape: ModelShape, window: int) -> dict[str, tuple[tuple[int, int, int], dict[str, Any]]]:
    """The heads and options of the layers without a window, and of those with one. A probe's `window` is short."""
    options = {"sinks": shape.family.sinks, "cap": shape.own.get(shape.family.attention_cap or "")}
    return {
        "sliding " if kind.window else "": (kind[:3], options | {"window": kind.window and window})
        for kind in (layer.attention for layer in shape.stack)
        if kind
    }


def run_check(check: Callable[[], Outcome]) -> tuple[bool, str]:
    """Whether it passed, and what was seen."""
    try:
        outcome = check()
    except Exception as error:  # a compiler or driver can fail in any way
        return False, f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return outcome.passed, f"relative error {outcome.error:.1e}, at most {outcome.bound:.1e} allowed"


def decoding_checks(probe: Probe, shape: ModelShape) -> dict[str, Callable[[], Outcome]]:
    found: dict[str, Callable[[], Outcome]] = {
        "greedy choice": partial(probe.choice, shape.vocabulary, constrained=False, sampled=False),
        "constrained sampling": partial(probe.choice, shape.vocabulary, constrained=True, sampled=True),
    }
    for name, (heads, options) in _attention_kinds(shape, 100).items():
        found[f"{name}decoding attention"] = partial(probe.paged_attention, *heads, **options)
    return found | (liger.checks(probe, shape, trainable=True) if probe.device.type == "cuda" else {})


def wants_triton(setting: str, device: torch.device, key: str) -> bool:
    """Resolve the setting `key`, such as `training.kernels`."""
    if setting == "triton" and device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise UserError(f"{key}: triton needs a GPU, or TRITON_INTERPRET=1. Set `{key}: torch`.")
    return setting == "triton" or (setting == "auto" and device.type == "cuda")


def require(wanted: dict[str, Callable[[], Outcome]], subject: object, remedy: str) -> None:
    """Stop the job if a kernel disagrees with its reference. A process checks each kernel once for one `subject`."""
    for name, check in wanted.items():
        if (name, subject) not in _passed:
            passed, seen = run_check(check)
            if not passed:
                raise UserError(
                    f"The {name} kernel failed its start-up probe ({seen}). {remedy} to go without it, and please "
                    "report this with the output of `pvminer-fast doctor`."
                )
            _passed.add((name, subject))


def choose_kernels(setting: str, probe: Probe, shape: ModelShape, rank: int | None) -> Kernels:
    """Resolve `training.kernels`, and probe those that it needs."""
    if not wants_triton(setting, probe.device, "training.kernels"):
        return Kernels("torch", "torch", "torch")
    kernels = Kernels("triton", "triton", "triton")
    require(
        checks(kernels, probe, shape, rank), (probe.device, probe.dtype, shape, rank), "Set `training.kernels: torch`"
    )
    if optional := flash_attn_check(probe, shape):
        passed, seen = run_check(optional)
        if passed:
            return replace(kernels, trunk=FLASH_ATTN)
        log.warning("flash-attn will not be used for attention to the instruction: %s", seen)
    return kernels

"""Checks of each kernel against its reference on a real device: outputs and gradients, under a signed upstream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvminer_kernels.attention import TreeLayout, tree_attention
from pvminer_kernels.attention import reference as attention_reference
from pvminer_kernels.attention.trunk import TrunkKernel
from pvminer_kernels.backend import Backend
from pvminer_kernels.choice import choose_tokens
from pvminer_kernels.choice import reference as choice_reference
from pvminer_kernels.head import reference as head_reference
from pvminer_kernels.head import token_logprobs
from pvminer_kernels.head.sums import AnswerSums
from pvminer_kernels.lora import Activation, lora_mlp
from pvminer_kernels.lora import reference as lora_reference
from pvminer_kernels.paged import PagedLayout, Segment, paged_attention
from pvminer_kernels.paged import reference as paged_reference
from pvminer_kernels.sizes import PAGE

ERROR_FACTOR = 3  # times the error of the plain PyTorch reference in the same precision
ROUNDING = 2e-5  # always allowed: fp32 sums in another order. TF32 products are ten times worse.


class Outcome(NamedTuple):
    """The relative error, and its bound, of whichever output or gradient comes nearest to its bound."""

    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


def compare(fast: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Tensor]) -> Outcome:
    """Both functions take `inputs` and return a tensor or several. Those that require a gradient get one."""
    exact_type = torch.float64 if inputs[0].dtype == torch.float32 else torch.float32
    exact = _evaluate(reference, inputs, exact_type)

    def errors(function: Callable[..., Any]) -> Tensor:
        pairs = zip(_evaluate(function, inputs, inputs[0].dtype), exact, strict=True)
        return torch.stack([(found - wanted).norm() / wanted.norm().clamp(min=1e-30) for found, wanted in pairs])

    error, bound = errors(fast).nan_to_num(torch.inf), (ERROR_FACTOR * errors(reference)).clamp(min=ROUNDING)
    worst = (error / bound).argmax()
    return Outcome(error[worst].item(), bound[worst].item())


@torch.enable_grad()
def _evaluate(function: Callable[..., Any], inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    leaves = [tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad) for tensor in inputs]
    result = function(*leaves)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    generator = torch.Generator(leaves[0].device).manual_seed(1)
    # Rounded to bf16, so that every precision gets the same upstream gradient.
    upstreams = [torch.randn(output.shape, generator=generator, device=output.device).bfloat16() for output in outputs]
    loss = torch.stack([(output * upstream).sum() for output, upstream in zip(outputs, upstreams, strict=True)]).sum()
    trainable = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = torch.autograd.grad(loss, trainable) if trainable else ()
    return [tensor.detach() for tensor in (*outputs, *gradients)]


@dataclass
class Probe:
    """Seeded inputs on one device and in one precision, and a check for each kernel."""

    device: torch.device
    dtype: torch.dtype
    backend: Backend = "triton"

    def __post_init__(self) -> None:
        self._generator = torch.Generator(self.device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, trainable: bool = True) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.device)
        return values.mul_(scale).to(self.dtype).requires_grad_(trainable)

    def _integers(self, limit: int, count: int) -> Tensor:
        return torch.randint(limit, (count,), generator=self._generator, device=self.device)

    def head(
        self, width: int, trainable: bool, rows: int = 70, vocabulary: int = 300, cap: float | None = None
    ) -> Outcome:
        weight = self.normal(vocabulary, width, scale=width**-0.5, trainable=trainable)
        targets = self._integers(vocabulary, rows)
        # As in a tuned model, rows range from wrong to very sure of their target.
        sureness = torch.linspace(-2, 20, rows, device=self.device)[:, None]
        hidden = (self.normal(rows, width, scale=2) + sureness * weight[targets]).detach().to(self.dtype)
        fast = partial(token_logprobs, targets=targets, backend=self.backend, cap=cap)
        reference = partial(head_reference.token_logprobs, targets=targets, cap=cap)
        return compare(fast, reference, [hidden.requires_grad_(), weight])

    def sums(self) -> Outcome:
        logprobs = -self.normal(500).detach().float().abs()
        offsets = torch.tensor([0, 300, 300, 301, 700], device=self.device)
        weights = self.normal(2, 700, trainable=False).float().relu()
        rest: tuple[Any, ...] = self._integers(500, 700), offsets, *weights, -0.4
        return compare(
            lambda values: AnswerSums.apply(values, *rest),
            lambda values: head_reference.answer_sums(values, *rest),
            [logprobs.requires_grad_()],
        )

    def attention(
        self,
        heads: int,
        key_heads: int,
        size: int,
        subtree_end: Tensor,
        trunk_kernel: TrunkKernel | None = None,
        queries: Tensor | None = None,
        window: int | None = None,
        sinks: bool = False,
        cap: float | None = None,
    ) -> Outcome:
        layout, shared = TreeLayout(subtree_end, self.device, queries, window), {"scale": size**-0.5, "cap": cap}
        fast = _with_sinks(tree_attention, layout=layout, backend=self.backend, trunk_kernel=trunk_kernel, **shared)
        tree = {"subtree_end": subtree_end, "queries": queries, "window": window}
        inputs = [
            self.normal(layout.count, heads, size),
            *(self.normal(layout.size, key_heads, size) for _ in range(2)),
        ]
        inputs += [self.normal(heads, scale=3)] if sinks else []
        return compare(fast, _with_sinks(attention_reference.tree_attention, **tree, **shared), inputs)

    def paged_attention(
        self,
        heads: int,
        key_heads: int,
        size: int,
        window: int | None = None,
        sinks: bool = False,
        cap: float | None = None,
    ) -> Outcome:
        layout = samples_of_messages()
        shared = {"layout": layout, "scale": size**-0.5, "window": window, "cap": cap}
        stored = [self.normal(key_heads, 12 * PAGE, size, trainable=False) for _ in range(2)]
        inputs = [self.normal(len(layout.positions), heads, size, trainable=False), *stored]
        inputs += [self.normal(heads, scale=3, trainable=False)] if sinks else []
        fast = _with_sinks(paged_attention, backend=self.backend, **shared)
        return compare(fast, _with_sinks(paged_reference.paged_attention, **shared), inputs)

    def choice(self, vocabulary: int, constrained: bool, sampled: bool, rows: int = 5) -> Outcome:
        """A wrong token fails outright. The logits are peaked, so that no draw falls within rounding of two tokens."""
        logits = self.normal(rows, vocabulary, scale=8, trainable=False)
        words = self._integers(2**32, rows * (vocabulary // 32)).int().view(rows, -1)
        noise = torch.linspace(0.05, 0.9, rows, device=self.device)
        rest = words if constrained else None, noise if sampled else None, 0.8
        tokens, logprobs = choose_tokens(logits, *rest, self.backend)
        wanted, exact = choice_reference.choose_tokens(logits.double(), *rest)
        return Outcome(
            (logprobs - exact).abs().max().item() if tokens.equal(wanted.float()) else torch.inf, 5 * ROUNDING
        )

    def mlp(self, inner: int, rank: int, width: int = 64, tokens: int = 70, activation: Activation = "silu") -> Outcome:
        shapes = [(inner, width), (inner, width), (width, inner)]
        weights = [self.normal(*shape, scale=shape[1] ** -0.5, trainable=False) for shape in shapes]
        shapes = [(2 * rank, width), (rank, inner), (inner, rank), (inner, rank), (width, rank)]
        adapters = [self.normal(*shape, scale=shape[1] ** -0.5) for shape in shapes]

        def unpacked(block: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda inputs, *rest: block(inputs, rest[:3], rest[3], rest[4], rest[5:], activation=activation)

        inputs = [self.normal(tokens, width), *weights, *adapters]
        return compare(unpacked(partial(lora_mlp, backend=self.backend)), unpacked(lora_reference.lora_mlp), inputs)


def _with_sinks(attention: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """So that `compare` can give the sinks as a fourth input."""
    return lambda query, key, value, sinks=None: attention(query, key, value, sinks=sinks, **options)


def branching_tree(trunk: int, branches: Sequence[int]) -> Tensor:
    """`subtree_end` of a trunk and its branches, each of which forks in two halfway along."""
    ends = [trunk + sum(branches)] * trunk
    for length in branches:
        end, stem, fork = len(ends) + length, length // 2, length // 4
        ends += [end] * stem + [len(ends) + stem + fork] * fork + [end] * (length - stem - fork)
    return torch.tensor(ends)


def samples_of_messages() -> PagedLayout:
    """A pass that reads the end of an instruction and a message, and goes on with two samples and another answer."""
    instruction, message = (7, 2, 9), (4, 11)
    levels = [
        [Segment(0, 30, 0, 150, instruction), Segment(30, 109, 0, 150, instruction)],
        [Segment(30, 100, 150, 70, message), Segment(100, 106, 150, 70, message), Segment(106, 109, 150, 65, (1, 8))],
        [Segment(100, 101, 220, 1, (5,)), Segment(101, 106, 220, 66, (10, 3))],
    ]
    return PagedLayout(levels, np.r_[120:220, 220, 281:286, 212:215])

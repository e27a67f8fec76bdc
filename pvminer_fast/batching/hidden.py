"""From a tree's edges to the hidden states that the head reads."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.sharing import padded_shared
from pvminer_fast.models.delta_net import Rule
from pvminer_fast.models.last_layer import spread_rows
from pvminer_fast.models.tree_forward import Attend, run_decoder
from pvminer_kernels import RecurrenceLayout, TreeLayout, tree_attention
from pvminer_kernels.backend import send
from pvminer_kernels.recurrence.layout import tree_parents
from pvminer_kernels.sizes import padded_size

# Of the layer, this pass's keys and values, and its `sent` and `order`: the shared tokens' keys and values.
# In a recurrent layer, the recurrence's inputs take their place.
FetchShared = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class TreeArrays(NamedTuple):
    """A pass through the decoder, on the host. An array that the pass has no use for is empty."""

    tokens: np.ndarray
    positions: np.ndarray
    read: np.ndarray  # the tokens that go through the whole last layer, unless all do
    sent: np.ndarray  # the tokens whose keys and values go to the team
    order: np.ndarray  # as in `Part`
    sources: np.ndarray  # for each node, the place of its key among the shared tokens and then this pass's
    nodes: np.ndarray  # of the tokens
    subtree_end: np.ndarray

    @classmethod
    def of(cls, edges: Edges) -> Self:
        tree, nodes, part, none = edges.tree, edges.nodes, edges.part, np.empty(0, np.int64)
        sent = order = sources = none
        if part:
            sent = np.pad(nodes.searchsorted(edges.shared[part.own]), (0, part.width - len(part.own)))
            order = np.pad(part.order, (0, padded_shared(len(part.order)) - len(part.order)))
            sources = np.empty(len(tree.tokens), np.int64)
            sources[nodes] = len(order) + np.arange(len(nodes))
            sources[edges.shared] = np.arange(len(edges.shared))
        read = edges.read if len(edges.read) < len(nodes) else none
        return cls(tree.tokens[nodes], tree.positions[nodes], read, sent, order, sources, nodes, tree.subtree_end)

    def padded(self) -> "TreeArrays":
        """At one of a few sizes, for a CUDA graph. Each further token sees only itself, and half or all are read."""
        count, keys = len(self.tokens), len(self.subtree_end)
        more = padded_size(count, 64, 16) - count
        added = np.arange(keys, count + more + len(self.order))
        half, read = (count + more) // 2, self.read[:0]
        if 0 < len(self.read) <= half:
            read = np.union1d(self.read, np.setdiff1d(np.arange(half), self.read)[: half - len(self.read)])
        return self._replace(
            tokens=np.pad(self.tokens, (0, more)),
            positions=np.pad(self.positions, (0, more)),
            read=read,
            sources=np.pad(self.sources, (0, len(added) if len(self.sources) else 0)),
            nodes=np.concatenate([self.nodes, added[:more]]),
            subtree_end=np.concatenate([self.subtree_end, added + 1]),
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self))

    def queries(self, last: bool) -> Tensor:
        return torch.from_numpy(self.nodes[self.read] if last else self.nodes)


class TreePass:
    """`TreeArrays` on a device. One that is `reused` must be ready for any later tree of its sizes."""

    def __init__(self, arrays: TreeArrays, device: torch.device, *, reused: bool = False) -> None:
        self._arrays, self._reused, self._flat = arrays, reused, send(np.concatenate(arrays[:-2]), device)
        self.inputs, self.read, self.sent, self.order, self.sources = self._flat.split(
            [2 * len(arrays.tokens), *arrays.sizes[2:-2]]
        )
        self._layouts: dict[tuple[bool, int | None], TreeLayout] = {}

    def layout(self, last: bool = False, window: int | None = None) -> TreeLayout:
        """Of the `last` layer if that has fewer queries. A window that no token fills is none."""
        if window and window >= (self.layout(last).size if self._reused else self.layout(last).depth):
            window = None
        if (last, window) not in self._layouts:
            ends, queries = torch.from_numpy(self._arrays.subtree_end), self._arrays.queries(last)
            self._layouts[last, window] = TreeLayout(ends, self._flat.device, queries, window)
        return self._layouts[last, window]

    def overwrite(self, arrays: TreeArrays) -> None:
        """Become another pass of these sizes, in the memory that a CUDA graph has recorded."""
        self._arrays = arrays
        self._flat.copy_(send(np.concatenate(arrays[:-2]), self._flat.device))
        for (last, _), layout in self._layouts.items():
            layout.overwrite(torch.from_numpy(arrays.subtree_end), arrays.queries(last))

    def run(self, decoder: Any, last: int | None = None, shared: FetchShared | None = None, **kernels: Any) -> Tensor:
        """The hidden states. Given the `last` layer's index, only those that are read are right.

        `kernels` go to `tree_attention`.
        """
        last = last if len(self.read) else None
        attention, recurrence = partial(self._attend, last, shared, **kernels), partial(self._recur, shared)
        return run_decoder(
            decoder, self.inputs.view(2, -1), Attend(attention, recurrence, None if last is None else self.read)
        )

    def _with_shared(self, shared: FetchShared, layer: int, own: Tensor) -> Tensor:
        return torch.cat([shared(layer, own, self.sent, self.order), own])

    def _attend(
        self,
        last: int | None,
        shared: FetchShared | None,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        **options: Any,
    ) -> Tensor:
        if shared:
            both = self._with_shared(shared, layer, torch.stack([key, value], dim=1))
            key, value = both.transpose(0, 1).index_select(1, self.sources)
        if layer != last:
            return tree_attention(query, key, value, self.layout(False, window), **options)
        output = tree_attention(query.index_select(0, self.read), key, value, self.layout(True, window), **options)
        return spread_rows(output, self.read, len(query))

    @cached_property
    def _chunks(self) -> tuple[RecurrenceLayout, Tensor]:
        """Of the whole tree, and the nodes of this pass's tokens."""
        device = self._flat.device
        return RecurrenceLayout(tree_parents(self._arrays.subtree_end), device), send(self._arrays.nodes, device)

    def _recur(self, shared: FetchShared | None, layer: int, inputs: Tensor, rule: Rule) -> Tensor:
        """Every pass runs the rule over all shared tokens, so that no rank waits for another's state."""
        layout, nodes = self._chunks
        if not shared:
            return rule(inputs, layout, (None, None))[0]
        inputs = self._with_shared(shared, layer, inputs).index_select(0, self.sources)
        return rule(inputs, layout, (None, None))[0].index_select(0, nodes)


def tree_hidden(decoder: Any, edges: Edges, device: torch.device, **options: Any) -> Tensor:
    """The last hidden state before each edge. `options` are those of `TreePass.run`."""
    hidden = TreePass(TreeArrays.of(edges), device).run(decoder, **options)
    return hidden.index_select(0, send(edges.parents, device))

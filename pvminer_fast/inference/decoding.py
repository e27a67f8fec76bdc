"""The decoder: flat passes that read prompts and write answers, which finished requests leave and new ones join.

docs/decoding.md explains it. It is greedy or samples as its rows say, whatever the model's generation config says.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import llguidance.numpy
import numpy as np
import torch
from torch import Tensor

from pvminer_fast.errors import UserError
from pvminer_fast.inference.drafts import Drafter
from pvminer_fast.inference.passes import Passes
from pvminer_fast.inference.rows import Request
from pvminer_fast.inference.schedule import Budget, Pass, Schedule
from pvminer_fast.inference.sizing import SIZES, Capacity, Sizes, capacity_that_fits
from pvminer_fast.inference.storage import Storage
from pvminer_fast.models import tree_forward
from pvminer_fast.models.graphs import GraphPool
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels import Backend, choose_tokens
from pvminer_kernels.backend import send, uses_triton
from pvminer_kernels.paged import Room

_FEWEST_TO_SPLIT = 32  # rows; with fewer, a pass takes as long as reading the weights, and two would read them twice


class _Launched(NamedTuple):
    built: Pass
    chosen: Tensor  # on the host, once `ready` is
    ready: Any


class Decoder:
    """Takes over the attention of `model`, a transformers causal LM. Its weights may change between calls, in place.

    `rows` answers are under way at once, each expected to need `tokens` of storage beside its instruction. A caller
    that knows its requests gives the storage's `capacity` instead.
    """

    def __init__(
        self,
        model: Any,
        rows: int | None = None,
        tokens: int = 1536,
        *,
        capacity: Capacity | None = None,
        drafter: Drafter | None = None,
        temperature: float = 1.0,
        backend: Backend = "auto",
        sizes: Sizes | None = None,
    ) -> None:
        tree_forward.take_over(model)
        shape, decoder = ModelShape.from_config(model.config.to_dict()), model.get_decoder()
        self._head = head = model.get_output_embeddings().weight
        self._sizes = sizes = sizes or SIZES[head.device.type]
        self.rows, self.drafter, self.temperature, self._backend = rows or sizes.rows, drafter, temperature, backend
        self._capacity = pages, states = capacity or capacity_that_fits(model, shape, self.rows, tokens, sizes)
        self._logit_cap = shape.logit_cap
        on_one_gpu = head.is_cuda and len({weight.device for weight in model.parameters()}) == 1
        graphs = GraphPool() if on_one_gpu and shape.replayable and uses_triton(backend, head) else None
        room = Room(
            2 * self.rows + 2, 2 * pages
        )  # a node has a segment for its own tokens and one for its descendants'
        self._passes = Passes(decoder, Storage(decoder, shape, pages, states), room, backend, graphs)
        self._logits = head.new_empty(sizes.logit_rows, len(head))
        self._executor = llguidance.LLExecutor()
        self.counts = Counter[str]()  # passes, their rows, and tokens: fed, drafted and written

    def decode(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield each request when its rows have finished. They are taken from `requests` only as there is room."""
        pages, states = self._capacity
        schedule, launched, waiting = Schedule(pages, self.drafter, states), deque[_Launched](), iter(requests)
        request = next(waiting, None)
        while request or schedule.rows:
            while request and (not schedule.rows or schedule.rows + len(request.rows) <= self.rows):
                if all(row.finished for row in request.rows):
                    yield request
                elif not schedule.admit(request):
                    if not schedule.rows:
                        raise UserError(
                            "A prompt and its answers do not fit in memory. Ask for fewer tokens or samples."
                        )
                    break
                request = next(waiting, None)
            # The host prepares one share of the rows while the device works on another.
            rows = min(self.rows, max(_FEWEST_TO_SPLIT, -(-schedule.rows // self._sizes.in_flight)))
            least_chance = self._sizes.least_chance(min(rows, schedule.rows), fed_twice=bool(states))
            built = schedule.next_pass(Budget(self._sizes.tokens, rows, least_chance))
            if built.tokens:
                launched += self._launch(built)
            if launched and (len(launched) >= self._sizes.in_flight or not built.tokens):
                yield from self._settle(schedule, launched.popleft())

    @torch.no_grad()
    def _launch(self, built: Pass) -> list[_Launched]:
        """Queue the pass on the device. One that only reads prompts has nothing to wait for."""
        hidden, device = self._passes(built), self._head.device
        drafted = len(built.choosing) - len(built.choices)
        self.counts.update(passes=1, rows=len(built.choices), fed=len(built.tokens), drafted=drafted)
        if not built.choices:
            return []
        hidden, choosing, parts = hidden.to(device), np.array(built.choosing), []
        extras = [None if one is None else send(one, device) for one in (self._allowed(built), _noise(built))]
        for start in range(0, len(choosing), len(self._logits)):
            rows = slice(start, start + len(self._logits))
            allowed, noise = (None if one is None else one[rows] for one in extras)
            logits = self._logits_at(hidden, choosing[rows])
            parts.append(choose_tokens(logits, allowed, noise, self.temperature, self._backend))
        chosen = torch.cat(parts, 1).to("cpu", non_blocking=True)
        return [_Launched(built, chosen, torch.cuda.current_stream(device).record_event() if hidden.is_cuda else None)]

    def _logits_at(self, hidden: Tensor, tokens: np.ndarray) -> Tensor:
        """Samples that still agree ask for the same tokens, whose logits are computed once."""
        distinct, places = np.unique(tokens, return_inverse=True)
        count = min(self._passes.padded(len(distinct)), len(self._logits))
        rows = hidden.index_select(0, send(np.pad(distinct, (0, count - len(distinct))), hidden.device))
        logits = torch.mm(rows, self._head.T, out=self._logits[:count])
        if self._logit_cap:
            logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        if np.array_equal(distinct, tokens):
            return logits[: len(tokens)]
        return logits.index_select(0, send(places, hidden.device))

    def _allowed(self, built: Pass) -> np.ndarray | None:
        """The grammars' masks, computed while the device runs the layers."""
        if built.choices[0].row.matcher is None:
            return None
        bits = llguidance.numpy.allocate_token_bitmask(len(built.choosing), built.choices[0].row.vocabulary)
        starts = np.cumsum([0, *(len(choice.draft) + 1 for choice in built.choices)]).tolist()
        jobs: list[Any] = [
            (row.matcher, start, draft) for (_, row, draft), start in zip(built.choices, starts, strict=False)
        ]
        if plain := [job[:2] for job in jobs if not job[2]]:
            llguidance.numpy.fill_next_token_bitmask_par(self._executor, plain, bits)
        if drafted := [job for job in jobs if job[2]]:
            llguidance.numpy.fill_next_token_bitmask_par_with_draft_tokens(self._executor, drafted, bits)
        return bits

    def _settle(self, schedule: Schedule, launched: _Launched) -> list[Request]:
        if launched.ready:
            launched.ready.synchronize()  # the one wait of a pass
        tokens, logprobs = launched.chosen.tolist()
        done = schedule.settle(launched.built, list(map(int, tokens)), logprobs)
        self.counts["written"] += sum(len(row.answer) + row.stopped for request in done for row in request.rows)
        return done


def _noise(built: Pass) -> np.ndarray | None:
    parts = [row.noise[len(row.answer) :][: len(draft) + 1] for _, row, draft in built.choices if row.noise is not None]
    return np.concatenate(parts) if parts else None

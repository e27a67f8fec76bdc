import copy
import itertools
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode

from pvminer_fast.batching.tree import common_length
from pvminer_fast.errors import UserError
from pvminer_fast.inference import decoding
from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.inference.sizing import SIZES, Capacity
from pvminer_kernels.sizes import PAGE
from tests.support.decoding import answers, drafter_for, generate, request
from tests.support.families import DELTA_NET, FAMILIES
from tests.support.marks import slow
from tests.support.tiny import tiny_model

STOPS = range(10, 30)  # so many that rows finish at different steps
HYBRID = "qwen3_5_text"
SMALL = SIZES["cpu"]._replace(tokens=24, logit_rows=5, in_flight=2)


@pytest.fixture(autouse=True)
def split_small_batches(monkeypatch):
    monkeypatch.setattr(decoding, "_FEWEST_TO_SPLIT", 1)


def model_of(family, device="cpu", **changes):
    own = (
        copy.deepcopy(FAMILIES[family][1]) if family in ("gpt_oss", "gemma2") else DELTA_NET if family == HYBRID else {}
    )
    return tiny_model(family, **own | {"tie_word_embeddings": False}, **changes).to(device).eval()


def jobs(count):
    """Prompts under two instructions and none, some longer than a page, with limits from 1 to 90."""
    rng = random.Random(0)
    instructions = [rng.choices(range(300), k=length) for length in (130, 0, 64)]
    rests = [rng.choices(range(300), k=rng.choice([1, 5, 20, 70])) for _ in range(count)]
    limits = [90, 1, *rng.choices(range(2, 25), k=count - 2)]
    return [(instructions[at // 3 % 3], rests[at], limits[at]) for at in range(count)]


def requests(work, **settings):
    return (request(at, *job, STOPS, **settings) for at, job in enumerate(work))


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "gemma2", HYBRID, slow("llama")])
def test_greedy_equals_generate_with_drafts_or_without(device, family):
    model, work = model_of(family, device), jobs(13)
    wanted = [[generate(model, start + rest, limit, STOPS)] for start, rest, limit in work]
    assert {stopped for [(_, stopped)] in wanted} == {True, False}
    for (rows, sizes), drafts in itertools.product([(None, None), (1, None), (5, SMALL)], [False, True]):
        drafter = drafter_for(ids for [(ids, _)] in wanted) if drafts else None
        decoder = Decoder(model, rows, drafter=drafter, sizes=sizes)
        assert answers(decoder, requests(work)) == wanted
        saved = decoder.counts["written"] - decoder.counts["rows"]
        assert 0 < saved < decoder.counts["drafted"] if drafts else saved == 0


@pytest.mark.parametrize("samples", [None, slow(2)])
def test_through_the_triton_kernels(device, samples):
    model, work = model_of("qwen2", device), [(start, rest, min(limit, 9)) for start, rest, limit in jobs(4)]
    wanted = answers(Decoder(copy.deepcopy(model), backend="torch"), requests(work, samples=samples))
    if samples is None:
        assert wanted == [[generate(model, start + rest, limit, STOPS)] for start, rest, limit in work]
    for drafter in (None, drafter_for(own[0][0] for own in wanted)):
        assert answers(Decoder(model, drafter=drafter, backend="triton"), requests(work, samples=samples)) == wanted


def test_passes_that_are_padded_and_replayed_give_the_same_answers():
    """A stand-in for a CUDA graph runs again on the tensors and tables that it was recorded with."""
    model, work, replays = model_of("llama"), [(start, rest, min(limit, 6)) for start, rest, limit in jobs(4)], []

    def record(run):
        output = torch.zeros_like(run())
        return SimpleNamespace(replay=lambda: replays.append(output.copy_(run()))), output

    wanted, decoder = answers(Decoder(model), requests(work, samples=2)), Decoder(model, 4, backend="triton")
    decoder._passes._graphs = SimpleNamespace(record=record)
    assert answers(decoder, requests(work, samples=2)) == wanted
    assert len(replays) > decoder.counts["passes"] / 2


def test_samples_follow_the_models_distribution(device):
    model, prompt, count = model_of("llama", device, vocab_size=4, bos_token_id=0, eos_token_id=0), [1, 2, 3, 1], 3000
    every = list(itertools.product(range(4), repeat=3))
    ids = torch.tensor([[*prompt, *answer] for answer in every], device=device)
    logprobs = (model(ids).logits[:, 3:-1].double() / 1.5).log_softmax(-1).gather(2, ids[:, 4:, None])[..., 0]
    decoder = Decoder(model, count, 8, drafter=drafter_for([[1, 2, 3]]), temperature=1.5)
    [done] = decoder.decode([request(0, prompt[:2], prompt[2:], 3, samples=count)])
    seen = Counter(tuple(row.answer) for row in done.rows)
    assert chisquare([seen[answer] for answer in every], (count * logprobs.sum(1).exp()).tolist()).pvalue > 0.01
    assert decoder.counts["written"] > decoder.counts["rows"]
    for row in done.rows[:20]:
        assert row.logprobs == pytest.approx(logprobs[every.index(tuple(row.answer))].tolist(), abs=1e-4)


def test_samples_depend_on_the_seed_and_the_prompt_alone(device):
    model, work = model_of("qwen2", device), jobs(7)
    wanted = answers(Decoder(model), requests(work, samples=3))
    assert all(len({tuple(ids) for ids, _ in own}) > 1 for own in wanted)
    drafter = drafter_for(ids for own in wanted for ids, _ in own)
    assert answers(Decoder(model, 4, drafter=drafter, sizes=SMALL), requests(work, samples=3)) == wanted
    assert answers(Decoder(model, 1), requests(work[:2:-1], samples=3)) == wanted[:2:-1]  # as after a restart
    joined = [([], start + rest, limit) for start, rest, limit in work]
    assert answers(Decoder(model), requests(joined, samples=1)) == [own[:1] for own in wanted]
    assert answers(Decoder(model), requests(work, samples=3, seed=1)) != wanted


def test_what_prompts_and_samples_share_is_computed_once_and_finished_rows_cost_nothing():
    decoder, limits = Decoder(model_of("qwen2"), 6, temperature=0.1), [1, 2, 100, 3, 5]
    drawn = answers(decoder, (request(at, [7] * 200, [at] * 10, limit, samples=3) for at, limit in enumerate(limits)))
    starts = [{tuple(ids[:length]) for ids, _ in own for length in range(len(ids))} for own in drawn]
    assert sum(limits) < sum(map(len, starts)) < 3 * sum(limits) - 2 * len(limits)
    assert decoder.counts["fed"] == 200 + sum(9 + len(own) for own in starts)


@pytest.mark.parametrize(
    ("family", "drafts"),
    [(HYBRID, True), slow("llama", False), slow("llama", True)],
)
def test_samples_that_part_late_are_those_that_each_would_be_alone(device, family, drafts):
    model = model_of(family, device)
    work = [(start, rest, 150) for start, rest, _ in jobs(3)]
    alone = [request(at, *job, samples=5) for at, job in enumerate(work)]
    lone = [replace(one, index=5 * one.index + at, rows=[row]) for one in alone for at, row in enumerate(one.rows)]
    wanted = [own for [own] in answers(Decoder(model, temperature=0.004), lone)]
    drafter = drafter_for(ids for ids, _ in wanted) if drafts else None
    decoder = Decoder(model, 10, 200, drafter=drafter, temperature=0.004, sizes=SMALL)
    together = answers(decoder, (request(at, *job, samples=5) for at, job in enumerate(work)))
    assert [one for own in together for one in own] == wanted
    shared = [common_length(*np.array([a, b])) for own in together for (a, _), (b, _) in itertools.pairwise(own)]
    assert any(PAGE < length < 150 for length in shared)


def test_requests_wait_for_storage_and_one_that_can_never_fit_is_refused():
    model, work = model_of("llama", max_position_embeddings=256), jobs(9)
    wanted, decoder = answers(Decoder(model), requests(work)), Decoder(model, 9, tokens=1)
    assert answers(decoder, requests(work)) == wanted
    with pytest.raises(UserError, match="do not fit in memory"):
        answers(decoder, requests(work, samples=20))


def test_requests_wait_for_recurrent_states():
    model, work = model_of(HYBRID), jobs(7)
    wanted = answers(Decoder(model), requests(work, samples=3))
    assert answers(Decoder(model, capacity=Capacity(100, 6), sizes=SMALL), requests(work, samples=3)) == wanted
    with pytest.raises(UserError, match="do not fit in memory"):
        answers(Decoder(model, capacity=Capacity(100, 5)), requests(work, samples=3))


class Watch(TorchDispatchMode):
    """The largest tensor that an operator makes, and the operators that would wait for a device."""

    def __init__(self):
        super().__init__()
        self.largest, self.waits = 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.waits += any(name in str(function) for name in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal"))
        given = {one.untyped_storage().data_ptr() for one in arguments if isinstance(one, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in given and not keywords:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_a_pass_waits_once_and_a_longer_job_allocates_nothing_larger(monkeypatch):
    decoder, reads, tolist = Decoder(model_of("qwen2"), 4, sizes=SMALL), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(1) or tolist(tensor))
    stored, largest, taken = [one.data_ptr() for one in decoder._passes._storage.layers[0]], [], []
    for count in (8, 40):
        work = (taken.append(at) or request(at, [7] * 100, [at] * 6, 10) for at in range(count))
        with Watch() as watch:
            for done, _ in enumerate(decoder.decode(work), 1):
                assert taken[-1] < done + 5
        largest.append(watch.largest)
        assert watch.waits == 0
    assert largest[0] == largest[1] and stored == [one.data_ptr() for one in decoder._passes._storage.layers[0]]
    assert 0 < len(reads) <= decoder.counts["passes"]


def test_bf16_chooses_tokens_that_fp32_finds_best_or_nearly(device):
    exact, instruction = model_of("llama", device), list(range(100, 200))
    rounded = copy.deepcopy(exact)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    for done in Decoder(rounded).decode(request(0, instruction, range(length), 20) for length in (1, 9, 30)):
        ids = torch.tensor([*instruction, *done.rest, *done.rows[0].answer], device=device)
        logits = exact(ids[None, :-1]).logits[0, -20:]
        assert (logits.amax(1) - logits.gather(1, ids[-20:, None])[:, 0]).max() < 0.1

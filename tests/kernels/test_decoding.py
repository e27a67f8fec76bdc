import numpy as np
import pytest
import torch

from pvminer_kernels import PagedLayout, Segment, choose_tokens, paged_attention
from pvminer_kernels.paged import Room, blocks, reference
from pvminer_kernels.probe import Probe, samples_of_messages
from pvminer_kernels.sizes import PAGE

BACKENDS = ["triton", "torch"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("heads", [(2, 2, 16), (6, 2, 24), (7, 1, 8)], ids=str)
def test_attention_in_levels_is_one_softmax(device, monkeypatch, backend, dtype, heads):
    monkeypatch.setattr(blocks, "CPU_RUN", 3000)
    outcome = Probe(device, dtype, backend).paged_attention(*heads)
    assert outcome.passed, outcome


def test_the_reference_is_causal_attention_over_the_joined_sequences():
    layout, (query, key, value) = samples_of_messages(), torch.randn(3, 1, 12 * PAGE, 8)
    pages = {(7, 2, 9): 150, (4, 11): 70, (10, 3): 66}  # the last sample's
    slots = torch.cat([torch.cat([page * PAGE + torch.arange(PAGE) for page in own])[:n] for own, n in pages.items()])
    found = reference.paged_attention(query[0, :109, None], key, value, layout, 8**-0.5)[101:106, 0]
    joined = torch.cat([torch.zeros(281, 8), query[0, 101:106]])
    wanted = torch.nn.functional.scaled_dot_product_attention(joined, key[0, slots], value[0, slots], is_causal=True)
    torch.testing.assert_close(found, wanted[281:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_storage_that_no_sequence_holds_is_never_read_and_a_layout_can_be_overwritten(device, backend):
    full, positions = samples_of_messages(), np.zeros(128, np.int64)
    layout = PagedLayout([[Segment(0, 1, 0, 1, [7])]] * 3, positions, Room(segments=4, pages=20))
    query, (key, value) = torch.randn(128, 4, 16, device=device), torch.randn(2, 2, 12 * PAGE, 16, device=device)
    wanted = reference.paged_attention(query[:109], key, value, full, 0.25)
    for page, held in {0: 0, 6: 0, 9: 22, 11: 6, 8: 1, 5: 1, 3: 2}.items():
        key[:, page * PAGE + held : (page + 1) * PAGE] = value[:, page * PAGE + held : (page + 1) * PAGE] = torch.nan
    paged_attention(query, key, value, layout, backend=backend)
    layout.overwrite(full.levels, np.pad(full.positions, (0, 19)))
    torch.testing.assert_close(paged_attention(query, key, value, layout, backend=backend)[:109], wanted)


@pytest.mark.parametrize("pages", [range(1, 15), range(14, 0, -1)], ids=["in order", "scattered"])
@pytest.mark.parametrize("fed", [1, 2, 13, 850])
def test_long_sequences_in_fp32_on_a_cpu(pages, fed):
    """The end of an instruction, and under it a short row and one of a long message."""
    levels = [
        [Segment(0, fed, 0, 850, pages), Segment(fed, fed + 41, 0, 850, pages)],
        [Segment(fed, fed + 1, 850, 9, [0]), Segment(fed + 1, fed + 41, 850, 800, range(15, 28))],
    ]
    layout = PagedLayout(levels, np.r_[850 - fed : 850, 858, 1610:1650])
    query, (key, value) = torch.randn(fed + 41, 6, 8), torch.randn(2, 2, 28 * PAGE, 8)
    wanted = reference.paged_attention(query.double(), key.double(), value.double(), layout, 0.3)
    torch.testing.assert_close(paged_attention(query, key, value, layout, 0.3, "torch"), wanted.float())


@pytest.mark.parametrize("long", [False, True])
def test_large_scores_keep_their_digits_in_bf16(long):
    """As in Qwen2.5, where a bias makes every score large and their differences small."""
    torch.manual_seed(0)
    layout = (
        PagedLayout([[Segment(0, 109, 0, 1000, range(16))]], np.arange(891, 1000)) if long else samples_of_messages()
    )
    query, (key, value) = torch.randn(109, 2, 64), torch.randn(2, 1, 16 * PAGE, 64)
    query[..., 0], key[..., 0] = 64, 64
    rounded = [tensor.bfloat16() for tensor in (query, key, value)]
    wanted = reference.paged_attention(*(tensor.double() for tensor in rounded), layout, 0.125)
    assert (paged_attention(*rounded, layout, backend="torch") - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("vocabulary", [37, 4500])
@pytest.mark.parametrize("words", [None, -1, 1])
def test_the_choice_is_the_best_allowed_token_or_the_one_that_the_noise_falls_in(device, backend, vocabulary, words):
    random = np.random.default_rng(0)
    logits, allowed = 3 * random.standard_normal((6, vocabulary), np.float32), np.ones((6, vocabulary), bool)
    logits[0, [5, vocabulary - 1]] = 20  # a tie
    bits = None
    if words:
        mask = random.random((6, 32 * (-(-vocabulary // 32) + words))) < 0.6
        bits = torch.from_numpy(np.packbits(mask, 1, bitorder="little").view(np.int32)).to(device)
        allowed = np.pad(mask, [(0, 0), (0, 64)])[:, :vocabulary]
    weights = np.exp(logits.astype(float) / 0.7) * allowed
    chances, noise = weights / weights.sum(1, keepdims=True), np.array([0, 0.2, 0.4, 0.6, 0.8, 0.99], np.float32)
    for given, wanted in ((None, chances.argmax(1)), (noise, (chances.cumsum(1) > noise[:, None]).argmax(1))):
        given = None if given is None else torch.from_numpy(given).to(device)
        tokens, logprobs = choose_tokens(torch.from_numpy(logits).to(device), bits, given, 0.7, backend).tolist()
        assert tokens == wanted.tolist()
        assert logprobs == pytest.approx(np.log(chances[range(6), wanted]), abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_largest_noise_never_draws_a_forbidden_token(device, backend):
    logits, bits = torch.randn(40, 100, device=device), torch.full((40, 1), 0b1110, dtype=torch.int32, device=device)
    tokens, _ = choose_tokens(logits, bits, torch.full([40], 1 - 2**-24, device=device), backend=backend)
    assert set(tokens.tolist()) <= {1, 2, 3}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [2, 70, 200])
def test_a_sliding_window_reaches_across_levels(device, backend, window):
    assert Probe(device, torch.float32, backend).paged_attention(2, 1, 16, window).error < 1e-5

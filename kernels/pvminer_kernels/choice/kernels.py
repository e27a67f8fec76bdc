"""Choosing a token, in Triton. A program reads its row of logits once, and a second time to sample."""

import triton
import triton.language as tl


@triton.jit
def _scores(
    logits: tl.tensor, allowed: tl.tensor, tokens: tl.tensor, vocabulary: int, words: int, temperature: float
) -> tl.tensor:
    inside = tokens < vocabulary
    scores = tl.load(logits + tokens, inside, float("-inf")).to(tl.float32) / temperature
    if allowed is not None:
        bits = tl.load(allowed + tl.program_id(0) * words + tokens // 32, inside & (tokens < 32 * words), 0)
        scores = tl.where((bits >> (tokens % 32)) & 1 == 1, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["words", "rows"])
def choose(
    logits: tl.tensor, allowed: tl.tensor, noise: tl.tensor, chosen: tl.tensor,
    vocabulary: int, words: int, rows: int, temperature: float, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    logits += tl.program_id(0).to(tl.int64) * vocabulary
    peak, mass, token = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, vocabulary, COLUMNS):
        scores = _scores(logits, allowed, start + tl.arange(0, COLUMNS), vocabulary, words, temperature)
        best, place = tl.max(scores, 0, return_indices=True)
        token = tl.where(best > peak, start + place, token)
        raised = tl.maximum(peak, best)
        mass = mass * tl.exp(peak - raised) + tl.sum(tl.exp(scores - raised))
        peak = raised
    score = peak
    if noise is not None:
        left, drawn = tl.load(noise + tl.program_id(0)) * mass, tl.zeros((), tl.int32) + vocabulary
        for start in range(0, vocabulary, COLUMNS):
            tokens = start + tl.arange(0, COLUMNS)
            weights = tl.exp(_scores(logits, allowed, tokens, vocabulary, words, temperature) - peak)
            drawn = tl.minimum(drawn, tl.min(tl.where((tl.cumsum(weights) > left) & (weights > 0), tokens, vocabulary)))
            left -= tl.sum(weights)
        token = tl.where(drawn < vocabulary, drawn, token)  # rounding can step past the last
        score = tl.load(logits + token).to(tl.float32) / temperature
    tl.store(chosen + tl.program_id(0), token.to(tl.float32))
    tl.store(chosen + rows + tl.program_id(0), score - peak - tl.log(mass))

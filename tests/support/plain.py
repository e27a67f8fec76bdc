"""The method with nothing shared or fused: separate sequences, full logits, PEFT's LoRA and the equations in full."""

import copy
import math
import re
from collections import Counter
from functools import cache, partial

import peft
import torch
from torch.nn.functional import logsigmoid
from transformers import BitsAndBytesConfig

from tests.support.tiny import load_whole

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def with_lora(model, rank, alpha, targets=PROJECTIONS, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, **settings))


def in_nf4(folder, device="cpu", **more):
    """As QLoRA loads a model, but computing in fp32."""
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "float32"}
    quantization = BitsAndBytesConfig(load_in_4bit=True, **settings, **more)
    model = load_whole(folder, quantization_config=quantization, dtype=torch.float32, device_map={"": device})
    for module in model.modules():  # on some CPUs, inference would round to bf16
        module.support_avx512bf16_for_cpu = False
    return model


def answer_logprobs(model, prompt, answer):
    ids = torch.tensor([*prompt.tolist(), *answer.tolist()], device=model.device)
    logits = model(ids[None, :-1], logits_to_keep=len(answer)).logits[0]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]


class Plain:
    """The reference model is `model` as it is now; `examples` are the whole data set."""

    def __init__(self, model, examples, objective):
        self.model, self.objective = model, objective
        self.frozen = frozen = copy.deepcopy(model).requires_grad_(False)
        self._reference = cache(lambda example, at: answer_logprobs(frozen, example.prompt, example.answers[at].ids))
        counts = Counter(code for example in examples for code in example.codes or ["no annotation"])
        of_count = {"inverse_frequency": lambda n: 1 / n, "effective_number": lambda n: 0.01 / (1 - 0.99**n)}
        of_count = of_count.get(objective.class_weights, lambda n: 1)
        raw = [max(of_count(counts[code]) for code in example.codes or ["no annotation"]) for example in examples]
        raw = [value**objective.class_weight_power for value in raw]
        weights = [min(3, value * len(raw) / sum(raw)) for value in raw]
        self.class_weights = dict(zip(examples, weights, strict=True))

    def trained(self):
        parameters = self.model.named_parameters()
        as_ours = partial(re.compile(r"\.default|(?<=^model)\.language_model").sub, "")
        return {as_ours(name): value for name, value in parameters if value.requires_grad}

    def _weights(self, roles, scaffold):
        table = self.objective.weights
        named = ((1, table.code), (2, table.sub_code), (4, table.span))
        values = [max((weight for bit, weight in named if role & bit), default=scaffold) for role in roles]
        return torch.tensor(values, device=self.model.device)

    def _reward(self, example, logprobs, at, against):
        """r of the answer at this place, in a pair with the one at that."""
        answer, other = example.answers[at], example.answers[against]
        reference = 0 if self.objective.name == "simpo" else self._reference(example, at)
        weights = self._weights(answer.roles, self.objective.weights.scaffold)
        first = next(place for place, (a, b) in enumerate(zip(answer.ids, other.ids, strict=False)) if a != b)
        weights[first] = max(weights[first], self.objective.weights.divergence)
        reward = (weights * (logprobs - reference)).sum()
        return reward / weights.sum() if self.objective.normalize and weights.any() else reward

    def pairs_loss(self, example):
        """Summed over its pairs."""
        logprobs = [answer_logprobs(self.model, example.prompt, answer.ids) for answer in example.answers]
        return sum(self._pair_loss(example, at, logprobs[0], logprobs[at]) for at in range(1, len(logprobs)))

    def _pair_loss(self, example, at, logprobs, rejected_logprobs):
        objective, chosen, rejected = self.objective, example.answers[0], example.answers[at]
        c, j = self._reward(example, logprobs, 0, at), self._reward(example, rejected_logprobs, at, 0)
        beta, n_c, n_j = objective.beta, len(chosen.ids), len(rejected.ids)
        preference = {
            "pvminer": -logsigmoid(beta * (c - j)),
            "dpo": -logsigmoid(beta * (c - j)),
            "ipo": (c / n_c - j / n_j - 1 / (2 * beta)) ** 2,
            "simpo": -logsigmoid(2 * (c / n_c - j / n_j) - 0.5),
            "cal_dpo": -logsigmoid(c - j) + (c - 1 / (2 * beta)) ** 2 + (j + 1 / (2 * beta)) ** 2,
            "dpop": -logsigmoid(0.3 * (c - j - 50 * max(0, -c))),
        }[objective.name]
        return self.class_weights[example] * (preference + objective.gate_weight * self._gate(chosen, logprobs))

    def _gate(self, chosen, logprobs):
        objective = self.objective
        gates = (logprobs < math.log(objective.threshold)) * self._weights(chosen.roles, objective.gate_scaffold)
        return (gates * -logprobs).sum() / max(1, gates.sum())

    def sft_loss(self, example):
        """Summed over the answer's tokens, each of which carries the answer's gate."""
        objective, chosen = self.objective, example.answers[0]
        logprobs = answer_logprobs(self.model, example.prompt, chosen.ids)
        each = -self._weights(chosen.roles, objective.weights.scaffold) * logprobs
        return self.class_weights[example] * (each + objective.gate_weight * self._gate(chosen, logprobs)).sum()

    def backward(self, examples):
        """Leave the step's gradient in the model, and return its loss."""
        self.model.zero_grad()
        if self.objective.name == "sft":
            count = sum(len(example.answers[0].ids) for example in examples)
            losses = map(self.sft_loss, examples)
        else:
            count = sum(len(example.answers) - 1 for example in examples)
            losses = map(self.pairs_loss, examples)
        total = 0
        for loss in losses:
            if torch.is_grad_enabled():
                (loss / count).backward()
            total += loss.item() / count
        return total

    def check(self, figures):
        """A subclass checks the other figures of the last step."""

    @torch.no_grad()
    def validation_error(self, figures, examples):
        return abs(figures["loss"] / self.backward(examples) - 1)

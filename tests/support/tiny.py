"""Tiny random models, with stand-in tokenizers that keep the traits of the real families' templates."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from pvminer_fast.models.multimodal import WRAPPERS
from tests.support import pairs

TRL = Path(find_spec("trl").origin).with_name("chat_templates")
CORPUS = [
    '{"results": [{"Code": "SDOH", "Sub-code": "EconomicStability", "Span": "I cannot pay for the new pills"}, '
    '{"Code": "PartnershipPatient", "Sub-code": "salutation", "Span": "Hello doctor"}]}',
    '{"results": []}',
    "Label the message that the patient sent to the provider.\n\nThank you for your help with my appointment today.",
] * 2
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

QWEN2 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Qwen3 puts an empty think block in a finished last turn, and in the generation prompt only when thinking is off.
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
LLAMA = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nToday: {{ strftime_now('%d %b %Y') }}<|eot_id|>"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def tiny_tokenizer(family):
    if family == "llama":
        special = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
        settings = {"bos_token": special[0], "eos_token": special[1], "chat_template": LLAMA}
    else:
        special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        template = QWEN3 if family == "qwen3" else QWEN2
        settings = {"pad_token": special[0], "eos_token": special[2], "chat_template": template}
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if family == "llama":
        tokenizer.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)


def tokenizer_with(name):
    """With one of the real templates that TRL ships, whose markers are special tokens."""
    tokenizer, template = tiny_tokenizer("qwen2"), (TRL / f"{name}.jinja").read_text()
    markers = set(re.findall(r"<[|\uff5c][^<>\s']+[|\uff5c]>|<\w+_of_turn>|<\|\w+>|<\w+\|>", template)) - {
        "<|user|>",
        "<|assistant|>",
    }
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": sorted(markers)})
    tokenizer.chat_template = template
    return tokenizer


def _with_images(family, text):
    """The config of a multimodal model around these settings."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14, "head_dim": 8}
    if family.startswith("qwen"):
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    own = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    text |= {"model_type": "ministral3" if family == "mistral3" else f"{family}_text"}
    ties = {"tie_word_embeddings": text["tie_word_embeddings"], "image_token_index": text["vocab_size"] - 1}
    if family == "gemma4":
        vision |= {"num_key_value_heads": 2, "position_embedding_size": 8}
    return AutoConfig.for_model(family, text_config=text, vision_config=vision, **own, **ties)


def load_whole(folder, **options):
    """As a user would, with any vision tower."""
    if options.get("dtype") == torch.float64:  # which the grouped products do not take
        options["experts_implementation"] = "eager"
    with_images = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    return (AutoModelForImageTextToText if with_images else AutoModelForCausalLM).from_pretrained(folder, **options)


def tiny_model(family, tokenizer=None, **changes):
    tokenizer = tokenizer or tiny_tokenizer(family)
    settings = {
        "vocab_size": len(tokenizer) + 3,
        "hidden_size": 32,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": family != "llama",
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if family in ("gemma4", "gemma4_text"):
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        if family in WRAPPERS:
            model = AutoModelForImageTextToText.from_config(_with_images(family, settings | changes))
        else:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | changes))
        for name, parameter in model.named_parameters():  # far enough from the defaults for every weight to matter
            around_one = re.search("norm|scale", name) and family != "gemma3" and parameter.any()
            parameter.normal_(float(bool(around_one)), 1.5 if "sinks" in name else 0.15)
        for name, buffer in model.named_buffers():
            buffer.mul_(0.8 if name.endswith("layer_scalar") else 1)
    return model


def save_tiny_model(folder, family, tokenizer=None, **changes):
    tokenizer = tokenizer or tiny_tokenizer(family)
    tiny_model(family, tokenizer, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_torn_model(folder):
    """Trained on `pairs.examples`, it writes a message's last rejected answer twice as often as its gold one."""
    tokenizer, rows = tiny_tokenizer("qwen2"), []
    for example in pairs.examples():
        prompt = tokenizer.apply_chat_template(list(example.prompt), add_generation_prompt=True).input_ids
        for answer, weight in ((example.chosen, 1), (example.rejected[-1], 2)):
            rows.append((prompt, [*tokenizer.encode(answer), tokenizer.eos_token_id], weight))
    ids = torch.zeros(len(rows), max(len(prompt + answer) for prompt, answer, _ in rows), dtype=torch.long)
    weights = torch.zeros(ids.shape)
    for at, (prompt, answer, weight) in enumerate(rows):
        ids[at, : len(prompt + answer)] = torch.tensor(prompt + answer)
        weights[at, len(prompt) : len(prompt + answer)] = weight
    model = tiny_model("qwen2", tokenizer)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 150)
    for _ in range(150):
        losses = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.mT, ids[:, 1:], reduction="none")
        (losses * weights[:, 1:]).mean().backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

"""Time local prediction against transformers' `generate`: `python -m tests.inference.time_against_generate`.

Every reply has the same length, which spares `generate` the finished rows that it would keep in its batch. `generate`
shares nothing between batches, so its time for a message is taken from one batch.
"""

import argparse
import time
from functools import partial

import torch

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.inference.decoding import Decoder, Row
from pvminer_fast.models.merging import load_merged

INSTRUCTION_TOKENS, REPLY_TOKENS = 3300, 140


def generate(model, prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    settings = {"do_sample": False, "max_new_tokens": REPLY_TOKENS, "eos_token_id": None, "repetition_penalty": 1.0}
    return model.generate(ids.clamp(min=0), attention_mask=ids >= 0, pad_token_id=0, **settings)[:, width:].tolist()


def timed(name, work):
    wall, cpu = time.perf_counter(), time.process_time()
    replies = work()
    wall, cpu = (time.perf_counter() - wall) / len(replies), (time.process_time() - cpu) / len(replies)
    print(f"{name}: {wall:.3f} s a message ({cpu:.3f} s of CPU) over {len(replies)} messages", flush=True)
    return wall, cpu, replies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--messages", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4], help="of generate")
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()

    chat, prompter = ChatTokenizer.load(options.model), Prompter(Codebook.load("pv-miner"))
    prompts = chat.prompt_ids(map(prompter.chat, read_messages("sample", None)[: options.messages]))
    instruction = (prompts[0].instruction.tolist() * INSTRUCTION_TOKENS)[-INSTRUCTION_TOKENS:]
    rests = [prompt.rest.tolist() for prompt in prompts]
    model = load_merged(chat.source, options.precision)
    print(f"{model.device}, {torch.get_num_threads()} thread(s), {model.dtype}")
    model(torch.tensor([rests[0]], device=model.device))  # warms up

    def ours():
        rows = [Row(at, list(rest), REPLY_TOKENS) for at, rest in enumerate(rests)]
        list(Decoder(model, (), 64).decode(instruction, rows))
        return [row.answer for row in rows]

    wall, cpu, replies = timed("pvminer-fast", ours)
    model.set_attn_implementation("sdpa")
    for size in options.batch_sizes:
        work = partial(generate, model, [instruction + rest for rest in rests[:size]])
        their_wall, their_cpu, theirs = timed(f"generate, batch {size}", work)
        same = "equal" if theirs == replies[:size] else "differ"
        print(f"  {their_wall / wall:.1f} times ours ({their_cpu / cpu:.1f} in CPU time); replies {same}", flush=True)


if __name__ == "__main__":
    main()

"""Whole jobs in this process: what they write, how they resume, and what they refuse."""

import json
import math
import os
import shutil
import signal
from datetime import datetime
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from pvminer_fast.annotations.example import Example
from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.steps import step_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import TrainingConfig
from pvminer_fast.errors import Stopped, UserError
from pvminer_fast.files.locks import lock_folder
from pvminer_fast.training import checkpoints, train
from pvminer_fast.training.trainer import Trainer
from tests.support import pairs
from tests.support.families import LONG_ROPE
from tests.support.jobs import lines, losses, weights
from tests.support.plain import Plain
from tests.support.tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("one_rank")
TOLERANCE = 1e-4 if torch.cuda.is_available() else 0  # a CPU repeats itself bit for bit


def stop_after(monkeypatch, step):
    original = Trainer.step

    def stepping(trainer, prepared):
        figures = original(trainer, prepared)
        if trainer.done == step:
            os.kill(os.getpid(), signal.SIGUSR1)
        return figures

    monkeypatch.setattr(Trainer, "step", stepping)


def with_one_weight(value, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "edited")
    state = load_file(folder / "model.safetensors")
    state["model.norm.weight"][0] = value
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def count_reference_examples(monkeypatch):
    scored, original = [], Trainer.logprobs
    monkeypatch.setattr(
        Trainer, "logprobs", lambda trainer, examples: scored.extend(examples) or original(trainer, examples)
    )
    return scored


@pytest.mark.parametrize("lora", [{}, None])
def test_a_job_follows_plain_adamw_and_its_result_loads_without_us(job, sft_adapter, tiny_qwen, lora):
    config = job(model=str(tiny_qwen if lora is None else sft_adapter), lora=lora, training={"warmup_ratio": 0})
    result = train(config)

    model = AutoModelForCausalLM.from_pretrained(tiny_qwen)
    model = model if lora is None else peft.PeftModel.from_pretrained(model, sft_adapter, is_trainable=True)
    examples = load_examples(config.data.train, config, ChatTokenizer.load(config.model))
    plain = Plain(model, examples, config.objective)
    optimizer = torch.optim.AdamW(plain.trained().values(), config.training.learning_rate, weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, 6)
    for line, step in zip(lines(config), step_examples(examples, config), strict=True):
        loss, norm = plain.backward(step), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        wanted = {"loss": loss, "grad_norm": norm, "learning_rate": schedule.get_last_lr()[0]}
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
        assert line["pairs"] == sum(len(example.answers) - 1 for example in step)
        optimizer.step()
        schedule.step()

    ids = torch.tensor([examples[0].prompt.tolist()])
    logits = AutoModelForCausalLM.from_pretrained(result)(ids).logits
    torch.testing.assert_close(logits, model(ids).logits, rtol=0, atol=2e-3)
    assert not torch.allclose(logits, plain.frozen(ids).logits, atol=0.05)


def test_an_overfitted_model_gives_its_answer_and_stops_though_it_pads_with_that_token(job, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, pad_token="<|eot_id|>", eos_token="<|eot_id|>").save_pretrained(model)
    [*_, example] = pairs.examples()
    training = {"max_steps": 40, "learning_rate": 0.02, "precision": "auto"}
    result = train(job([example], model=str(model), lora=None, objective={"name": "sft"}, training=training))
    tokenizer = AutoTokenizer.from_pretrained(result)
    ids = tokenizer.apply_chat_template(list(example.prompt), add_generation_prompt=True, return_tensors="pt").input_ids
    output = AutoModelForCausalLM.from_pretrained(result).generate(ids, max_new_tokens=80)
    assert tokenizer.decode(output[0, ids.shape[1] :]) == example.chosen + "<|eot_id|>"


@pytest.mark.parametrize("settings", [
    {}, {"lora": None, "training": {"shard_weights": True}}, {"training": {"offload": "all", "precision": "bf16"}},
], ids=str)  # fmt: skip
def test_stopped_and_resumed_equals_unbroken(job, monkeypatch, settings):
    unbroken, broken = job(**settings), job(output="broken", **settings)
    train(unbroken)
    stop_after(monkeypatch, 3)
    with pytest.raises(Stopped, match="after step 3"):
        train(broken)
    shutil.rmtree(broken.output_dir / "reference")  # the reference must not become the model at step 3
    train(broken)
    for name in ("metrics", "validation"):
        assert losses(broken, name) == pytest.approx(losses(unbroken, name), rel=TOLERANCE * 100, abs=0)
    torch.testing.assert_close(weights(broken), weights(unbroken), rtol=0, atol=TOLERANCE * 100)


def test_an_incomplete_checkpoint_is_skipped_and_old_ones_are_pruned(job):
    config = job(training={"save_every": 1})
    result, wanted = train(config), losses(config)
    older, newest = sorted((config.output_dir / "checkpoints").iterdir())
    assert (older.name, newest.name) == ("step-00000005", "step-00000006")
    assert {path.name for path in newest.iterdir()} == {"adapter.safetensors", "checkpoint.json"}
    stored = load_file(newest / "adapter.safetensors")
    assert sum(map(len, stored.values())) == 3 * sum(tensor.numel() for tensor in weights(config).values())
    os.truncate(newest / "adapter.safetensors", 1000)
    shutil.rmtree(result)
    with (config.output_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train(config)
    assert losses(config) == pytest.approx(wanted, rel=TOLERANCE, abs=0)


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, monkeypatch):
    def save(tensors, path):
        if "00000004" in str(path):
            path.write_bytes(b"half")
            raise SafetensorError("I/O error: No space left on device (os error 28)")
        save_file(tensors, path)

    config = job(training={"save_every": 2, "keep_checkpoints": 1})
    monkeypatch.setattr(checkpoints, "save_file", save)
    with pytest.raises(UserError, match="No space"):
        train(config)
    assert [path.name for path in checkpoints.complete_checkpoints(config.output_dir / "checkpoints")] == [
        "step-00000002"
    ]
    monkeypatch.undo()
    train(config)
    assert list(losses(config)) == [1, 2, 3, 4, 5, 6]


def test_a_different_run_is_refused_by_what_changed_before_any_probe(job, tiny_llama, monkeypatch):
    config = job()
    train(config)
    wanted = lines(config)
    monkeypatch.delattr("pvminer_fast.training.job_setup.choose_kernels")
    changes = {
        "`objective.beta` was 0.5, not 0.1": job(objective={"beta": 0.1}),
        "`lora` was rank 4, alpha 6, not rank 8": job(lora={"rank": 8}),
        "`model` has other contents": job(model=str(tiny_llama)),
        "`data.train` has other contents": job(pairs.examples()[1:]),
        r"`data.train` has other contents \(its rows": job(pairs.examples()[::-1]),
        "changed with `data.system`": job(data={"system": "Be brief."}),
        "`seed` was 0": job(seed=1),
        "`objective.weights.span` was": job(objective={"weights": {"span": 2}}),
        "not None": job(lora=None),
        "`training.precision` was fp32": job(training={"precision": "bf16"}),
        "`deepspeed.gradient_clipping` was": job(deepspeed={"gradient_clipping": 2}),
        "`deepspeed.data_types.grad_accum_dtype` was": job(deepspeed={"data_types": {"grad_accum_dtype": "bf16"}}),
    }
    neutral = {
        "tokens_per_micro_batch", "kernels", "recompute", "shard_weights", "cuda_graphs", "offload", "save_every",
        "keep_checkpoints", "validate_every", "saved_adapters", "reference_cache", "share_instruction",
    }  # fmt: skip
    for key in TrainingConfig.model_fields.keys() - neutral - {"precision"}:  # so a new key must be sorted here
        changes[f"`training.{key}` was"] = job(training={key: 1 if key == "warmup_ratio" else 5})
    for message, changed in changes.items():
        with pytest.raises(UserError, match=message):
            train(changed)
    train(job(training={"tokens_per_micro_batch": 9, "recompute": True, "save_every": 1}))
    assert lines(config) == wanted


def test_a_busy_or_foreign_folder_is_left_alone(job):
    config = job()
    (config.output_dir / "adapter").mkdir(parents=True)
    with pytest.raises(UserError, match="this command did not write it"):
        train(config)
    with lock_folder(config.output_dir), pytest.raises(UserError, match="Another job"):
        train(config)
    (config.output_dir / "adapter").rmdir()
    (record := config.output_dir / "resolved_config.json").write_text('{"version": 1}')
    with pytest.raises(UserError, match=r"resolved_config\.json is damaged, or this command did not write it"):
        train(config)
    assert record.read_text() == '{"version": 1}'


def test_an_input_in_the_place_of_an_output_is_refused(job):
    first = job(data={"validation": None}, training={"max_steps": 1})
    shutil.rmtree(train(first))
    data = pairs.write_pairs(first.output_dir / "validation.jsonl")
    rows = data.read_bytes()
    with pytest.raises(UserError, match="is also an input"):
        train(job(data={"validation": data}, training={"max_steps": 1}))
    assert data.read_bytes() == rows


def test_figures_on_other_validation_data_are_set_aside(job, monkeypatch, tmp_path):
    other = pairs.write_pairs(tmp_path / "other.jsonl", pairs.examples()[:2])
    unbroken = job(output="unbroken", data={"validation": other})
    train(unbroken)
    stop_after(monkeypatch, 4)
    with pytest.raises(Stopped):
        train(first := job())
    earlier = losses(first, "validation")
    train(job(data={"validation": other}))
    assert losses(first, "validation-earlier-1") == earlier and list(earlier) == [0, 3]
    assert losses(first, "validation") == pytest.approx({6: losses(unbroken, "validation")[6]}, rel=1e-4)


def test_the_reference_cache_is_found_by_content(job, tmp_path, monkeypatch, tiny_qwen, sft_adapter):
    scored, shared = count_reference_examples(monkeypatch), {"reference_cache": tmp_path / "cache", "epochs": 1}

    def newly_scored(examples=None, training=shared, **settings):
        scored.clear()
        config = job(examples, output=f"run{len(list(tmp_path.iterdir()))}", training=training, **settings)
        train(config)
        return len(scored), lines(config)[0]["loss"]

    assert newly_scored()[0] == 5
    assert newly_scored(pairs.examples()[::-1], objective={"name": "dpo"}) == (0, pytest.approx(math.log(2), abs=1e-4))
    os.truncate(next((tmp_path / "cache").glob("*/*")), 500)
    assert newly_scored()[0] == 5
    assert newly_scored([*pairs.examples(), pairs.examples("Other. ")[0]])[0] == 1
    assert newly_scored(pairs.examples("0" + pairs.INSTRUCTION))[0] == 5
    assert newly_scored(pairs.examples("1" + pairs.INSTRUCTION))[0] == 5  # prompts as long, and the same answers
    assert newly_scored(model=str(sft_adapter), objective={"name": "dpo"}) == (5, pytest.approx(math.log(2), abs=1e-4))
    assert newly_scored(training=shared | {"precision": "bf16"})[0] == 5
    assert newly_scored(model=with_one_weight(1.5, tiny_qwen, tmp_path))[0] == 5


def test_another_day_finds_the_same_reference(job, tiny_llama, tmp_path, monkeypatch):
    scored, training = count_reference_examples(monkeypatch), {"reference_cache": tmp_path / "cache", "max_steps": 1}
    for year in (2025, 2031):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime(year, 1, 1)
            train(job(model=str(tiny_llama), output=str(year), training=training))
    assert len(scored) == 5


def test_a_nan_stops_the_job_before_any_update(job, tiny_qwen, tmp_path):
    model = with_one_weight(torch.nan, tiny_qwen, tmp_path)
    config = job(model=model, objective={"name": "sft"}, training={"save_every": 1})
    with pytest.raises(UserError, match="step 1 is not finite"):
        train(config)
    assert not (config.output_dir / "checkpoints").exists()


def test_long_rows_are_refused_by_id_or_dropped_and_counted(job, caplog):
    long = Example("the-long-one", ({"role": "user", "content": "MARKER " * 200},), "{}", (pairs.answer([pairs.COST]),))
    with pytest.raises(UserError, match=r"1 example \(the-long-one\) over 400 tokens") as error:
        train(job([*pairs.examples(), long], data={"max_tokens": 400}))
    config = job([*pairs.examples(), long], data={"max_tokens": 400, "too_long": "drop"}, training={"epochs": 1})
    train(config)
    assert sum(line["examples"] for line in lines(config)) == 5
    assert "1 example (the-long-one)" in caplog.text
    assert "MARKER" not in caplog.text + str(error.value)


def test_pairs_without_roles_need_scaffold_weight(job):
    chat = [Example("chat", ({"role": "user", "content": "Hello"},), "Good day", ("Go away",))]
    with pytest.raises(UserError, match=r"\(chat\).*objective.name: dpo"):
        train(job(chat))
    config = job(chat, objective={"name": "dpo"})
    train(config)
    assert lines(config)[-1]["rewards/margins"] > 0


def test_settings_that_contradict_an_adapter_are_refused(job, sft_adapter, tmp_path):
    for lora, message in [({"rank": 8}, "lora.rank is 8, but the adapter"), (None, "lora: null contradicts")]:
        with pytest.raises(UserError, match=message):
            train(job(model=str(sft_adapter), lora=lora))
    file = Path(shutil.copytree(sft_adapter, tmp_path / "dora")) / "adapter_config.json"
    plain = json.loads(file.read_text())
    for key, value in [("use_dora", True), ("init_lora_weights", "OLoRA"), ("init_lora_weights", "astra")]:
        file.write_text(json.dumps(plain | {key: value}))
        with pytest.raises(UserError, match=f"`{key}` is not supported"):
            train(job(model=str(file.parent)))


@pytest.mark.parametrize(("family", "changes", "message"), [
    ("gemma", {}, "`gemma` architecture"),
    ("olmo2", {}, "`olmo2` architecture"),
    ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ("phi3", {"pad_token_id": 0, "rope_parameters": dict(LONG_ROPE), "original_max_position_embeddings": 9}, "over 9 "),
    ("llama", {"hidden_act": "gelu"}, "`gelu` activation"),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
])  # fmt: skip
def test_what_would_not_be_exact_is_refused_by_name(job, tmp_path, family, changes, message):
    folder = save_tiny_model(tmp_path / "model", family, **changes)
    (folder / "model.safetensors").unlink()  # no weights are needed to refuse
    with pytest.raises(UserError, match=message):
        train(job(model=str(folder)))


def test_a_kernel_that_fails_its_probe_stops_the_job(job, monkeypatch, probed_anew):
    from pvminer_kernels.head import sweep

    original = sweep.hidden_gradient
    monkeypatch.setattr(sweep, "hidden_gradient", lambda *arguments: original(*arguments) * 1.001)
    with pytest.raises(UserError, match=r"head kernel failed its start-up probe.*training.kernels: torch"):
        train(job(training={"kernels": "triton"}))


def test_a_signal_in_the_reference_pass_keeps_what_was_scored(job, monkeypatch):
    config, scored, original = job(), [], Trainer.logprobs

    def signalled(trainer, examples):
        scored.extend(examples)
        if len(scored) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(trainer, examples)

    monkeypatch.setattr("pvminer_fast.training.trainer.PASS_EXAMPLES", {"cpu": 2, "cuda": 2})
    monkeypatch.setattr(Trainer, "logprobs", signalled)
    with pytest.raises(Stopped, match="reference pass"):
        train(config)
    train(config)
    assert len(scored) == 5

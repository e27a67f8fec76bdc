"""Learning from the model's own samples: the equations, resuming, what it learns, and what it refuses."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import pvminer_fast
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.errors import UserError
from pvminer_fast.objectives.reward import advantages, rewards
from pvminer_fast.training import job as whole_job
from pvminer_fast.training import train
from tests.support import forked, launch, lockstep, pairs
from tests.support.jobs import lines, saved, steps_logged, weights
from tests.support.tiny import save_torn_model

pytestmark = pytest.mark.usefixtures("one_rank")
REWARD = {"name": "reward", "samples": 8}
SCENARIOS = {
    "lora": {},
    "one example a micro-batch, recomputed": {"training": {"tokens_per_micro_batch": 1, "recompute": True}},
    "all weights": {"lora": None, "training": {"learning_rate": 3e-4}},
}


@pytest.fixture(scope="module")
def torn(tmp_path_factory):
    return str(save_torn_model(tmp_path_factory.mktemp("torn")))


def scenario(model, name):
    base = {"model": model, "objective": REWARD | {"threshold": 0.66}}
    return base | SCENARIOS[name]


def assert_exact(result):
    assert max(result[name] for name in ("loss", "gradient", "norm", "validation")) < 1e-4, result
    assert result["facts"]["repeated"] and result["facts"]["ranked"] > 3


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_rank(torn, name):
    result = lockstep.compare(scenario(torn, name))
    assert_exact(result)
    assert (result["micro_batches"] > 1) == ("micro-batch" in name)


def test_two_ranks(torn, tmp_path):
    """The second step has one example, so one rank draws nothing and runs a filler."""
    (path := tmp_path / "scenarios.json").write_text(json.dumps({name: scenario(torn, name) for name in SCENARIOS}))
    statuses, output = forked.run(ranks=2, prepare=partial(lockstep.compare_all, path))
    assert statuses == [0, 0], output
    results = json.loads(path.with_name("results.json").read_text())
    assert results.keys() == SCENARIOS.keys()
    for result in results.values():
        assert_exact(result)


def test_through_the_triton_kernels_with_samples_that_are_cut_off(torn):
    training = {"kernels": "triton", "max_steps": 1, "examples_per_step": 1}
    trainer, plain = lockstep.start(scenario(torn, "lora") | {"training": training})
    step = trainer.prepare(trainer.examples[4:])
    trainer._sampler._context = step.examples[0].prompt_length + len(step.examples[0].answers[0].ids)
    lockstep.copy_weights(trainer, plain)
    figures, loss = trainer.step(step), plain.backward(step.examples)
    norm = torch.stack([one.grad.norm() for one in plain.trained().values()]).norm().item()
    assert [figures["loss"], figures["grad_norm"]] == pytest.approx([loss, norm], rel=1e-4)
    assert 0 < figures["samples/cut_off"] == plain.facts["cut_off"] / 8 < 1
    trainer.engine.close()


def test_a_reward_is_the_slope_of_the_mean_f1():
    random = np.random.default_rng(0)
    totals = np.array([[900, 1000, 1100], [2400, 3100, 3000], [3000, 4200, 4000], [2000, 4200, 4000]]) * 1e3
    tallies = np.concatenate([random.integers(0, 5, (20, 4, 2)), np.zeros((20, 4, 1))], -1)
    for left_out, rows in ((set(), [0, 1, 2, 3]), ({"sub_code"}, [0, 2, 3])):
        before, after = (
            (2 * one[..., 0] / one[..., 1:].sum(-1))[..., rows].mean(-1) for one in (totals, totals + tallies)
        )
        slope = (after - before) * totals[rows, 1:].sum(-1).mean()
        assert rewards(tallies, np.zeros(20), totals, left_out) == pytest.approx(slope, abs=1e-4)


def test_advantages_are_clipped_and_exactly_zero_among_equals():
    assert advantages(np.array([[0.1] * 3, [0, 0, 9.0]])).tolist() == [[0, 0, 0], [-3, -3, 3]]


def test_a_model_that_prefers_a_wrong_label_learns_the_right_one(job, torn):
    examples = [pairs.examples()[at] for at in (0, 3, 4)]

    def triples(model):
        prompts = [{"query": one.prompt[0]["content"]} for one in examples]
        return [row["output"] for row in pvminer_fast.predict(model, prompts, codebook="pv-miner", other_prompt=True)]

    config = job(
        examples, model=torn, objective="reward", training={"epochs": 20, "examples_per_step": 5, "learning_rate": 1e-3}
    )
    assert triples(torn) == [one.rejected[-1] for one in examples]
    assert triples(train(config)) == [one.chosen for one in examples]
    scores = [line["samples/f1"] for line in lines(config)]
    assert np.mean(scores[:3]) < 0.8 and np.mean(scores[-3:]) > 0.9


def test_a_message_whose_samples_agree_costs_no_training(job, torn):
    config = job(pairs.examples()[4:], model=torn, objective=REWARD | {"samples": 2}, training={"max_steps": 8})
    train(config)
    assert any(line["grad_norm"] > 0 for line in lines(config))
    agreed = [line for line in lines(config) if line["samples/distinct"] == 1]
    assert agreed and all((line["tokens/computed"], line["grad_norm"]) == (1, 0) for line in agreed)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats itself bit for bit")
def test_a_killed_job_resumes_to_the_same_weights(job, torn):
    settings = {"model": torn, "objective": REWARD, "training": {"epochs": 5, "save_every": 2}}
    unbroken, broken = job(**settings), job(output="broken", **settings)
    process = forked.Command("train", "--config", saved(broken))
    launch.wait_until(process, lambda: steps_logged(broken.output_dir) >= 5)
    process.kill()
    launch.finish([process])
    assert not (broken.output_dir / "adapter").exists()
    train(unbroken)
    train(broken)
    torch.testing.assert_close(weights(broken), weights(unbroken), rtol=0, atol=0)
    for name in ("metrics", "validation"):
        assert [line["samples/f1"] for line in lines(broken, name)] == [
            one["samples/f1"] for one in lines(unbroken, name)
        ]


def test_what_it_cannot_do_is_refused_before_the_weights_load(job, monkeypatch):
    monkeypatch.delattr(whole_job, "load_model")
    with pytest.raises(UserError, match="shard_weights"):
        train(job(objective="reward", deepspeed={"zero_optimization": {"stage3_max_reuse_distance": 0}}))
    with pytest.raises(ValueError, match="shard_weights"):
        job(objective="reward", training={"shard_weights": True})
    first, *others = pairs.examples()
    for answer in ("Take the pills.", pairs.answer([("Other", "None", "Hello")])):
        with pytest.raises(UserError, match=r"gold answer of 1 example \(m0\).*data.codebook"):
            train(job([replace(first, chosen=answer), *others], objective="reward"))


@pytest.mark.parametrize("given", [{"name": "reward", "beta": 0.1}, {"name": "dpo", "samples": 4}, {"samples": 4}])
def test_a_key_of_another_objective_is_refused(given):
    with pytest.raises(ValueError, match=f"does not use `{[*given][-1]}`"):
        ObjectiveConfig(**given)

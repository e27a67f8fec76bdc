"""Every accepted key of the `deepspeed` section trains as it should, and any other is refused."""

import json
from typing import get_args

import pytest
import torch

from pvminer_fast.config import load_config
from pvminer_fast.config.schema import Section, flatten
from pvminer_fast.config.zero import DeepSpeedKeys
from pvminer_fast.errors import UserError
from tests.support import forked, launch, lockstep
from tests.training import four_ranks
from tests.training.four_ranks import EXACT, ROUNDED


def accepted(section, prefix=""):
    for name, field in section.model_fields.items():
        kind = get_args(field.annotation)[0]
        nested = isinstance(kind, type) and issubclass(kind, Section)
        yield from accepted(kind, f"{prefix}{name}.") if nested else [prefix + name]


def test_each_accepted_key_has_a_scenario_and_is_documented():
    scenarios = [*EXACT.values(), *ROUNDED.values(), four_ranks.CLIPPED]
    keys = set(accepted(DeepSpeedKeys))
    assert keys == {key for scenario in scenarios for key, _ in flatten(scenario["deepspeed"])}
    page = (launch.ROOT / "docs" / "training.md").read_text()
    assert not [key for key in keys if f"{key.rpartition('.')[2]}`" not in page]


@pytest.mark.parametrize(("override", "message"), [
    ("zero_optimization.zero_quantized_gradients=true", "`zero_quantized_gradients` is not supported"),
    ("zero_optimization.mics_shard_size=2", "deepspeed.zero_optimization: unknown key `mics_shard_size`"),
    ("zero_optimization.offload_param.device=nvme", "offload_param.device: should be 'cpu' or 'none'"),
    ("zero_optimization.sub_group_size=many", "sub_group_size: should be a valid integer"),
    ("gradient_cliping=1", "Did you mean `gradient_clipping`"),
    ("prescale_gradients=true", "`prescale_gradients`"),
])  # fmt: skip
def test_another_key_or_value_is_refused_by_name(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", [f"deepspeed.{override}"])


def test_gradient_clipping_bounds_what_adam_is_given(one_rank, tiny_qwen):
    trainer, _ = lockstep.start({"model": str(tiny_qwen), **four_ranks.CLIPPED})
    assert trainer.step(next(trainer.steps()))["grad_norm"] > 0.1
    assert trainer.engine.whole("adapter", "exp_avg").norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)
    trainer.engine.close()


@pytest.fixture(scope="module")
def on_four_ranks(tiny_qwen, sft_adapter, tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("starts ranks on the CPU")
    folder = tmp_path_factory.mktemp("four")
    prepare = four_ranks.Scenarios(folder, tiny_qwen, sft_adapter).run
    statuses, output = forked.run(ranks=4, prepare=prepare)
    assert statuses == [0] * 4, output
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_loss_and_gradients_on_four_ranks_are_the_plain_ones(on_four_ranks, name):
    result = on_four_ranks[name]
    worst = max(result[figure] for figure in ("loss", "gradient", "norm", "validation"))
    assert worst < 1e-4 if name in EXACT else 1e-4 < worst < 0.2, result


@pytest.mark.parametrize("name", four_ranks.RESUMED)
def test_a_job_with_hpz_that_is_stopped_and_resumed_saves_the_weights_of_one_without(on_four_ranks, name):
    assert on_four_ranks[name] == {"reference": 0, "losses": 0, "weights": 0}


def test_a_group_that_does_not_divide_the_ranks_is_refused(on_four_ranks):
    assert "must divide the number of ranks, 4" in on_four_ranks["groups of 3"]

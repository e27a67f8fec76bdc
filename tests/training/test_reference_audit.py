"""An earlier release, under `zero_hpz_partition_size`, stored the base model's log-probs as an adapter's."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pvminer_fast.errors import UserError
from pvminer_fast.training import train
from pvminer_fast.training.job_record import needs_audit
from tests.support.jobs import lines
from tests.training.test_job import count_reference_examples

pytestmark = pytest.mark.usefixtures("one_rank")
WRONG = "trained against the base model"


def only_file(cache):
    [path] = cache.glob("*/*.safetensors")
    return path


def as_released(cache, values_from=None):
    values = {key: value.clone() for key, value in load_file(only_file(values_from or cache)).items()}
    save_file(values, only_file(cache), {"version": "1"})


def released_record(config, **zero):
    path = config.output_dir / "resolved_config.json"
    record = json.loads(path.read_text())
    record.pop("reference", None)
    record["config"]["deepspeed"] = {"flops_profiler": {}, "zero_optimization": zero}  # the first is now refused
    path.write_text(json.dumps(record))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "resolved_config.json")
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def dpo(job, sft_adapter):
    def make(output, cache=None, model=sft_adapter, precision="fp32"):
        training = {"max_steps": 2, "save_every": 1, "reference_cache": cache, "precision": precision}
        return job(output=output, model=str(model), objective={"name": "dpo"}, training=training)

    return make


@pytest.fixture
def base_cache(dpo, tiny_qwen, tmp_path):
    train(dpo("base", tmp_path / "base-cache", tiny_qwen))
    return tmp_path / "base-cache"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sound_shared_file_is_used_and_a_wrong_one_is_not(dpo, base_cache, tmp_path, monkeypatch, precision):
    train(dpo("first", cache := tmp_path / "cache", precision=precision))
    as_released(cache)
    scored = count_reference_examples(monkeypatch)
    train(dpo("second", cache, precision=precision))
    assert len(set(scored)) <= 2 and only_file(cache)

    as_released(cache, base_cache)
    wrong, before = only_file(cache), only_file(cache).read_bytes()
    for name in ("third", "fourth"):
        train(config := dpo(name, cache, precision=precision))
        assert lines(config)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4 if precision == "fp32" else 0.05)
    assert wrong.read_bytes() == before and len(list(cache.glob("*/*"))) == 2


@pytest.mark.parametrize(("shared", "finished", "size"), [
    (False, False, 1), (False, True, 2), (True, True, 1),
])  # fmt: skip
def test_a_job_trained_on_a_wrong_file_is_told_and_loses_nothing(dpo, base_cache, tmp_path, shared, finished, size):
    cache = tmp_path / ("cache" if shared else "out/reference")
    result = train(config := dpo("out", cache if shared else None))
    if not finished:
        shutil.rmtree(result)
    as_released(cache, base_cache)
    released_record(config, zero_hpz_partition_size=size)
    before = contents(config.output_dir)
    with pytest.raises(UserError, match=WRONG):
        train(config)
    assert contents(config.output_dir) == before
    shutil.rmtree(cache)  # the verdict outlasts its evidence
    with pytest.raises(UserError, match=WRONG):
        train(config)


def test_a_job_with_hpz_is_judged_by_its_files_or_else_by_its_settings(dpo):
    result = train(config := dpo("out"))
    wanted = load_file(result / "adapter_model.safetensors")
    as_released(config.output_dir / "reference")
    released_record(config, zero_hpz_partition_size=2)
    assert needs_audit(config.output_dir, cache_is_shared=False)
    shutil.rmtree(result)
    shutil.rmtree(config.output_dir / "checkpoints" / "step-00000002")
    torch.testing.assert_close(load_file(train(config) / "adapter_model.safetensors"), wanted)
    assert not needs_audit(config.output_dir, cache_is_shared=True)

    released_record(config, zero_hpz_partition_size=2)
    shutil.rmtree(config.output_dir / "reference")
    with pytest.raises(UserError, match=WRONG):
        train(config)

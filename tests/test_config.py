import pytest

from pvminer_fast.config import load_config, shipped_configs
from pvminer_fast.errors import UserError

SMALLEST = "model: m\noutput_dir: out\ndata: {train: pairs.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(text, encoding)
        return load_config(tmp_path / "c.yaml", overrides)

    return from_text


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name(name):
    assert load_config(name).model


def test_defaults_follow_the_objective(load):
    ours, dpop = load(SMALLEST, "objective.weights.span=2").objective, load(SMALLEST + "objective: dpop").objective
    assert (ours.beta, ours.threshold, ours.gate_weight, ours.class_weights) == (0.5, 0.66, 0.5, "inverse_frequency")
    assert list(ours.weights.model_dump().values()) == [1.1, 1.2, 2, 0, 0]
    assert (dpop.beta, dpop.penalty, dpop.gate_weight, dpop.class_weights) == (0.3, 50, 0, "none")
    assert list(dpop.weights.model_dump().values()) == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_people_type_it(load, encoding):
    text = SMALLEST + "sft:\nlora: null\ntraining:\n  learning_rate: 2e-4\n"
    config = load(text.replace("\n", "\r\n"), "training.epochs=2", "output_dir=2027", encoding=encoding)
    assert (config.training.learning_rate, config.training.epochs, config.lora) == (0.0002, 2, None)
    assert str(config.output_dir) == "2027"
    assert load(SMALLEST.replace("out\n", "caf\u00e9\n"), encoding=encoding).output_dir.name == "caf\u00e9"


@pytest.mark.parametrize("name", ["007", "2e-4", "2027-01-02", "2027-13-45", "12:30"])
def test_yaml_does_not_convert_a_name(load, name):
    config = load(SMALLEST, f"output_dir={name}", "seed=010")
    assert (str(config.output_dir), config.seed) == (name, 10)


def test_anchors_and_merges_are_followed(load):
    config = load(SMALLEST + "training: &both {epochs: 2, save_every: 7}\nsft: {<<: *both, epochs: 5}")
    assert config.sft == {"epochs": 5, "save_every": 7}


@pytest.mark.parametrize(("text", "override", "message"), [
    (SMALLEST, "training.epoch=1", "training: unknown key `epoch`. Did you mean `epochs`?"),
    (SMALLEST, "sft.learning_rat=1", "Did you mean `learning_rate`?"),
    (SMALLEST, "objective.threshold=66", "objective.threshold: should be less than or equal to 1"),
    (SMALLEST, "objective.name=orpo", "objective.name: should be 'pvminer'"),
    (SMALLEST, "training.learning_rate=.nan", "training.learning_rate: should be a finite number"),
    (SMALLEST, "training.epochs", "key.path=value"),
    (SMALLEST, "deepspeed.zero_optimization.stage=2", "can only be 3"),
    (SMALLEST, "deepspeed.gradient_accumulation_steps=2", "Use `training.examples_per_step`"),
    ("model: m\noutput_dir: out\n", "data.codebook=x", "data.train: this key is required"),
    (SMALLEST + "data: {train: other}", "seed=1", "line 4: the key `data` is given twice"),
    (SMALLEST + "seed: !!python/object/apply:os.getpid []", "seed=1", "line 4"),
    (SMALLEST + "seed: !!int ten", "lora=null", "line 4: a value is not of its tag's type"),
    (SMALLEST + "version: 2\nnew: 1", "seed=1", "format version 2"),
    (SMALLEST, 'data.system="\\ud83d"', "half of a character"),
    (SMALLEST, 'data.system="\\UFFFFFFFF"', "not YAML text"),
    ("", "seed=1", "must hold `key: value` lines"),
])  # fmt: skip
def test_a_mistake_is_named(load, text, override, message):
    with pytest.raises(UserError) as error:
        load(text, override)
    assert message in str(error.value)


def test_another_objective_over_a_built_config_starts_from_its_own_defaults():
    built = load_config("demo")
    assert load_config(built, ["objective.name=dpo"]).objective == load_config("demo", ["objective.name=dpo"]).objective

import pytest

from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.objectives.class_weights import class_weights

CODES = [{"a"}, {"a"}, {"a"}, {"a", "b"}, set(), set()]  # a four times, b once, none twice


@pytest.mark.parametrize(("settings", "raw"), [
    ({}, [1 / 4, 1 / 4, 1 / 4, 1, 1 / 2, 1 / 2]),
    ({"class_weight_power": 0.5}, [0.5, 0.5, 0.5, 1, 0.5**0.5, 0.5**0.5]),
    ({"class_weights": "effective_number"}, [0.253781] * 3 + [1] + [0.502513] * 2),
    ({"class_weights": "none"}, [1] * 6),
    ({"name": "dpo"}, [1] * 6),
])  # fmt: skip
def test_the_rarest_code_sets_the_weight(settings, raw):
    wanted = [value * 6 / sum(raw) for value in raw]
    assert class_weights(CODES, ObjectiveConfig(**settings)).tolist() == pytest.approx(wanted, rel=1e-5)


def test_the_cap_comes_after_the_mean():
    weights = class_weights([{"a"}] * 99 + [{"b"}], ObjectiveConfig())
    assert weights[[0, -1]].tolist() == pytest.approx([50 / 99, 3])

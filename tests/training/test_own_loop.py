import re

import pytest
from transformers import AutoModelForCausalLM

from tests.support.launch import ROOT
from tests.support.plain import Plain


def test_the_documented_loop_gives_the_plain_loss(tiny_qwen):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "kernels.md").read_text(), re.DOTALL)[-1]
    model, other = (AutoModelForCausalLM.from_pretrained(tiny_qwen) for _ in range(2))
    names = {"name": str(tiny_qwen), "model": model}
    exec(code, names)
    wanted = Plain(other, names["examples"], names["objective"]).backward(names["examples"])
    assert names["loss"].item() == pytest.approx(wanted, rel=1e-5)
    assert (model.lm_head.weight.grad - other.lm_head.weight.grad).abs().max() < 1e-5

"""flash-attn is optional: whatever state it is in, the job goes on."""

import sys

import pytest
import torch

from pvminer_fast.models import kernel_choice
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels.probe import Probe


@pytest.mark.parametrize(("distribution", "tried"), [("flash_attn-2.8.3", False), ("flash_attn_4-4.0.0b43", True)])
def test_a_flash_attn_that_fails_on_import_is_skipped(device, tmp_path, monkeypatch, distribution, tried):
    if "flash_attn" in sys.modules:
        pytest.skip("a real flash-attn is in use")
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    (tmp_path / "flash_attn/__init__.py").write_text("raise ImportError('undefined symbol')")
    (tmp_path / f"{distribution}.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kernel_choice, "generation", lambda device: 9)
    monkeypatch.setattr(kernel_choice, "checks", lambda *_: {})
    warnings = []
    monkeypatch.setattr(kernel_choice.log, "warning", lambda _, seen: warnings.append(seen))
    shape = ModelShape(1, 16, 16, 1, 1, 16, 300, tied=True, qkv_bias=False)
    assert kernel_choice.choose_kernels("triton", Probe(device, torch.float16), shape, 4).trunk is None
    assert warnings == ["ImportError: undefined symbol"] * tried

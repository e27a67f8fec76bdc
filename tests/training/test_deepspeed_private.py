"""The private names that we use still mean what we take them to, and stand in one file."""

import inspect
import re

import torch
from deepspeed.comm.torch import build_shm_op
from deepspeed.utils import groups

from pvminer_fast.training import deepspeed_private as private
from tests.support import lockstep
from tests.support.launch import ROOT


def test_the_names_of_an_engine(one_rank, tiny_qwen):
    hpz = {"zero_optimization": {"zero_hpz_partition_size": 2}}
    trainer, _ = lockstep.start({"model": str(tiny_qwen), "objective": {"name": "sft"}, "deepspeed": hpz})
    engine, adapter = trainer.engine, trainer.engine.parameters["adapter"]
    assert private.whole_size(adapter) == trainer.setup.adapter.size
    assert torch.equal(private.shard(adapter), engine.whole("adapter"))
    [master] = private.master_weights(engine.deepspeed)
    assert torch.equal(master, engine.whole("adapter"))
    assert {"reduce_and_partition_stream", "offload_optimizer"} <= vars(engine.deepspeed.optimizer).keys()

    adapter.all_gather()  # the two below are assigned by us, which would hide a change of name
    adapter.partition()
    assert torch.equal(adapter.ds_secondary_tensor, master) and groups._ZERO_PARAM_INTRA_PARALLEL_GROUP is not None
    private.drop_copies(adapter)
    engine.close()
    assert adapter.ds_secondary_tensor is None and groups._get_zero_param_intra_parallel_group() is None


def test_the_table_of_ops_decides_whether_one_is_built():
    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    with private.without_compiled_ops():
        assert build_shm_op() is None


def test_muon_is_imported_without_a_compiler(one_rank):
    from deepspeed.runtime.zero.muon import original_muon

    assert "@compiler.compile()" in inspect.getsource(original_muon)
    assert original_muon.muon_update.__code__.co_filename == original_muon.__file__


def test_no_other_file_uses_them():
    pattern = re.compile(r"\.ds_\w|deepspeed\.(optimizer|ops|runtime)\b|__compatible_ops__|\.partition\(has")
    users = [path.name for path in (ROOT / "pvminer_fast").rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["deepspeed_private.py"]

"""What every forked command would otherwise spend seconds on."""
# ruff: noqa: F401

import atexit
import gc
import threading

import deepspeed
import peft
import tqdm
import transformers.models.qwen2.modeling_qwen2

import pvminer_fast.cli
import pvminer_fast.training.job
from pvminer_fast.training.deepspeed_private import import_muon_uncompiled

import_muon_uncompiled()
_ = deepspeed.ops.__compatible_ops__  # asks the compiler
tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leave behind
gc.freeze()  # or each fork copies every page that a collection visits
atexit.register(gc.unfreeze)

"""What training needs of the process that it runs in, and what it gives back. No torch until it is needed."""

import gc
import os


def use_growing_segments() -> None:
    """Micro-batches differ in length, which would fragment fixed segments. PyTorch reads this as CUDA starts."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # the user's, which the older name would override
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def interpret_without_a_gpu() -> None:
    """Triton reads the variable when it is first imported."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def release_memory() -> None:
    """A model, its engine and its CUDA graphs refer to each other, so only a collection frees them."""
    import torch

    gc.collect()
    gc.collect()  # the adapter, which autograd's nodes hid from the first
    torch.cuda.empty_cache()

"""How much the kernels work on at once. It imports no torch, so that a memory model can read it."""

CPU_RUN, GPU_RUN = 2**19, 2**24  # elements that the PyTorch norm and activation take at a time
ATTENTION_RUN = 256  # queries that the PyTorch attention takes at a time
HEAD_SCRATCH = 208 * 2**20  # bytes for the Triton head's chunk of logits
SCRATCH_LOGITS = 24 * 2**20  # in the PyTorch head's chunk; each is held in fp32 and in the input's type
PAGE = 64  # tokens whose keys and values the decoder stores together; every attention tile divides it


def padded_size(size: int, least: int, steps: int) -> int:
    """Rounded up to a multiple of `least`, and to one of `steps` sizes between a power of two and the next."""
    return size + -size % max(least, 2 ** size.bit_length() // (2 * steps))

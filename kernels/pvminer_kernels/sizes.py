"""How much the kernels work on at once. It imports no torch, so that a memory model can read it."""

CPU_RUN, GPU_RUN = 2**19, 2**24  # elements that the PyTorch norm and activation take at a time
ATTENTION_RUN = 256  # queries that the PyTorch attention takes at a time
HEAD_SCRATCH = 208 * 2**20  # bytes for the Triton head's chunk of logits
PAGE = 64  # tokens whose keys and values the decoder stores together; every attention tile divides it

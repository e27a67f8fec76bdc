"""From examples to micro-batches: tokens, roles and the prefix tree."""

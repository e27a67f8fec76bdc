# One 80 GB GPU. On one of 40 or 48 GB, add `quantize=nf4`.
#   pvminer-fast run --config medgemma-27b data.train=MESSAGES
model: google/medgemma-27b-text-it
output_dir: runs/medgemma-27b
data:
  train: messages.jsonl
  codebook: pv-miner
lora: {rank: 16, alpha: 32}
training:
  epochs: 3
  examples_per_step: 8
  learning_rate: 2.0e-4
  precision: bf16

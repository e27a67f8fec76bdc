# One GPU of 24 GB or more. Only the text side is trained.
#   pvminer-fast run --config medgemma-4b data.train=MESSAGES
model: google/medgemma-4b-it
output_dir: runs/medgemma-4b
data:
  train: messages.jsonl
  codebook: pv-miner
lora: {rank: 16, alpha: 32}
training:
  epochs: 3
  examples_per_step: 8
  learning_rate: 2.0e-4
  precision: bf16

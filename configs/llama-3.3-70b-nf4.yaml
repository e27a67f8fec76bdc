# One 80 GB GPU, with the frozen weights in 4 bits.
#   pvminer-fast run --config llama-3.3-70b-nf4 data.train=MESSAGES
model: meta-llama/Llama-3.3-70B-Instruct
output_dir: runs/llama-3.3-70b-nf4
data:
  train: messages.jsonl
  codebook: pv-miner
lora: {rank: 16, alpha: 32}
quantize: nf4
training:
  epochs: 3
  examples_per_step: 8
  learning_rate: 2.0e-4
  precision: bf16

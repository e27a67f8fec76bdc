# One GPU, or several of one node under `deepspeed`, which then split the instruction.
#   pvminer-fast train --config configs/llama-3.2-3b.yaml model=SFT_ADAPTER data.train=PAIRS
model: meta-llama/Llama-3.2-3B-Instruct
output_dir: runs/llama-3.2-3b
data:
  train: pairs.jsonl
  codebook: pv-miner
objective: {name: pvminer}
lora: {rank: 16, alpha: 32}
training:
  epochs: 3
  examples_per_step: 8
  learning_rate: 2.0e-4
  warmup_ratio: 0.1
  precision: bf16

# One GPU, or several of one node under `deepspeed`, which then split the instruction.
#   pvminer-fast train --config configs/qwen2.5-1.5b.yaml model=SFT_ADAPTER data.train=PAIRS
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/qwen2.5-1.5b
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

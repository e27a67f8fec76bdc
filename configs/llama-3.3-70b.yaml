# Eight 80 GB GPUs, which shard the weights and split the instruction.
#   deepspeed pvminer_fast/train.py --config configs/llama-3.3-70b.yaml model=SFT_ADAPTER data.train=PAIRS
model: meta-llama/Llama-3.3-70B-Instruct
output_dir: runs/llama-3.3-70b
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
launcher: deepspeed

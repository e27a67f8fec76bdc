# What `plan` starts from when it is given no config. --model replaces the model.
model: qwen2.5-1.5b
output_dir: runs/planned
data:
  train: pairs.jsonl

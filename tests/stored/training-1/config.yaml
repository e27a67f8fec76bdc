version: 1
model: model
output_dir: out
data: {train: pairs.jsonl}
objective: {name: dpo}
lora: {rank: 1, alpha: 2}
training: {max_steps: 3, examples_per_step: 2, learning_rate: 0.01, precision: fp32, save_every: 2}

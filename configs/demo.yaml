# A few minutes on two CPU cores: preference training of a small model on the shipped, model-labelled sample.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo
data:
  train: sample
objective: {name: pvminer}
training:
  max_steps: 4
  examples_per_step: 3

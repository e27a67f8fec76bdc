# The whole method on the shipped, model-labelled sample: `pvminer-fast run --config run-sample`.
# It shows the stages on two CPU cores. The model and the data are too small for the scores to mean much.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/sample
data:
  train: sample
  group_by: patient
objective: {name: pvminer}
sft:
  epochs: 2
  max_steps: null
  learning_rate: 2.0e-3
training:
  max_steps: 4
predict:
  max_new_tokens: 256
  samples: null  # remove this line to score a vote too, which is slow on a CPU

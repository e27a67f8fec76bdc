model: model
output_dir: out
data: {train: messages.jsonl, template: "Label: {{ text }}"}
lora: {rank: 2, alpha: 4}
training: {max_steps: 2, examples_per_step: 3, precision: fp32, saved_adapters: 1}
predict: {max_new_tokens: 6, precision: fp32}

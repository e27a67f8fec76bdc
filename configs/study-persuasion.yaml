# The CPU study of docs/study.md on Persuasion for Good. docs/public-data.md says how to make `data/persuasion`.
#   pvminer-fast compare --config study-persuasion
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/study-persuasion
data:
  train: data/persuasion/small/train.jsonl
  validation: data/persuasion/small/validation.jsonl
  test: data/persuasion/small/test.jsonl
  codebook: data/persuasion/codebook.yaml
  template: "{{ text }}"
sft: {epochs: 1, max_steps: null, learning_rate: 2.0e-3}
training: {max_steps: 20}
predict: {max_new_tokens: 256, batch_size: 256}
compare:
  arms: [sft-continued, dpo, pvminer, no-class-weights]
  seeds: [0, 1]

# The CPU study of docs/study.md on PHEE. docs/public-data.md says how to make `data/phee`.
#   pvminer-fast compare --config study-phee
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/study-phee
data:
  train: data/phee/small/train.jsonl
  validation: data/phee/small/validation.jsonl
  test: data/phee/small/test.jsonl
  codebook: data/phee/codebook.yaml
  template: "{{ text }}"
sft: {epochs: 1, max_steps: null, learning_rate: 2.0e-3}
training: {max_steps: 10}
predict: {max_new_tokens: 384, batch_size: 256}
compare:
  arms: [sft-continued, dpo, pvminer, no-class-weights]
  seeds: [0]

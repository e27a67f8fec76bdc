# The full study on one GPU: every objective and ablation, votes, three seeds, and all of Persuasion for Good.
# docs/public-data.md says how to make `data/persuasion`, and docs/study.md gives the command for PHEE.
#   pvminer-fast compare --config study-1.5b
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/study-1.5b
data:
  train: data/persuasion/train.jsonl
  validation: data/persuasion/validation.jsonl
  test: data/persuasion/test.jsonl
  codebook: data/persuasion/codebook.yaml
training: {epochs: 3, examples_per_step: 8, learning_rate: 2.0e-4, precision: bf16}
predict: {batch_size: 256}
compare:
  arms:
    - sft-continued
    - dpo
    - ipo
    - simpo
    - cal_dpo
    - dpop
    - pvminer
    - no-class-weights
    - no-gate
    - no-token-weights
    - no-confusions
    - no-class-weights-slow: {objective: {name: pvminer, class_weights: none}, training: {learning_rate: 5.0e-5}}
    - reward
  votes: [sft, reward]
  seeds: [0, 1, 2]

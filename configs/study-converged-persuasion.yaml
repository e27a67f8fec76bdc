# The study of docs/study.md from a converged SFT model, on Persuasion for Good.
# docs/public-data.md says how to make `data/persuasion`.
#   pvminer-fast compare --config study-converged-persuasion
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/study-converged-persuasion
data:
  train: data/persuasion/medium/train.jsonl
  validation: data/persuasion/medium/validation.jsonl
  test: data/persuasion/medium/test.jsonl
  codebook: data/persuasion/codebook.yaml
  template: "{{ text }}"
sft: {epochs: 3, learning_rate: 2.0e-3}
training: {epochs: 1, save_every: 10}
predict: {max_new_tokens: 512}
compare:
  arms:
    - sft-continued
    - reward
    - pvminer
    - no-class-weights
    - no-class-weights-slow: {objective: {name: pvminer, class_weights: none}, training: {learning_rate: 5.0e-5}}
  votes: [sft, reward]

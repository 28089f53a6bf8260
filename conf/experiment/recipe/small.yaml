# @package _global_
# A model of the size of `tiny`, trained briefly enough for a CPU.
# It has no time to overfit, so dropout would only slow learning.
defaults:
  - /experiment/recipe/short_turns

data:
  batch_tokens: null
  batch_size: 64
model:
  dropout: 0.0
optim:
  lr: 3e-3
  warmup_steps: 200
  label_smoothing: 0.0  # with smoothing, kNN would lower perplexity just by undoing the smoothing
knn:
  tune_examples: 1000
trainer:
  max_epochs: 1
  val_check_interval: 325
  val_examples: 1000

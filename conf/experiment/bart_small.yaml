# @package _global_
# A short fine-tuning run of BART-base on en-en, small enough for a CPU.
defaults:
  - /experiment/recipe/short_turns
  - override /data: xdailydialog
  - override /model: bart

data:
  batch_tokens: null
  batch_size: 8
  test_examples: 1000
model:
  trim_vocabulary: true
optim:
  warmup_steps: 25
  label_smoothing: 0.0
knn:
  tune_examples: 500
trainer:
  max_epochs: null
  max_steps: 250
  val_examples: 200
  val_replies: 0

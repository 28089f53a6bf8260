# @package _global_
defaults:
  - override /model: hdld

data:
  batch_tokens: null
  batch_size: 64
optim:
  lr: 2e-3
  warmup_steps: 200
trainer:
  max_epochs: 1
  val_check_interval: 250

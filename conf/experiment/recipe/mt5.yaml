# @package _global_
defaults:
  - override /data: xdailydialog
  - override /model: mt5
  - override /knn: none

data:
  label_dropout: 0.0
  source_tokens: 512
  utterance_tokens: 200
  future_tokens: 200
  batch_tokens: null
  batch_size: 8  # equal to 4 examples with two steps of gradient accumulation
optim:
  lr: 2e-5
  betas: [0.9, 0.999]
  weight_decay: 0.0
  warmup_steps: 500
  label_smoothing: 0.0
decode:
  max_tokens: 200
trainer:
  monitor_subset: all  # as in the paper, this includes leaked validation dialogues
  max_epochs: 5
  patience: null
  monitor: bleu2
  val_replies: 1000

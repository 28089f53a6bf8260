# @package _global_
defaults:
  - override /data: xdailydialog
  - override /model: mbart
  - override /decode: beam
  - override /knn: paper

data:
  label_dropout: 0.0
  source_tokens: 512
  utterance_tokens: 200
  future_tokens: 200
  batch_tokens: 2048  # equal to 1,024 tokens with two steps of gradient accumulation
model:
  dropout: 0.3
  attention_dropout: 0.1
optim:
  lr: 3e-5
  eps: 1e-6
  weight_decay: 0.0
  warmup_steps: 2500
  label_smoothing: 0.2
decode:
  max_tokens: 200
trainer:
  monitor_subset: all  # as in the paper, this includes leaked validation dialogues
  max_epochs: null
  max_steps: 40000
  patience: null
  gradient_clip_val: null

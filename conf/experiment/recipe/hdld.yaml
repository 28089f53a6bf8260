# @package _global_
defaults:
  - /experiment/recipe/short_turns
  - override /model: hdld
  - override /knn: none

data:
  batch_tokens: null
model:
  width: 512
  layers: 6
  heads: 8
  feed_forward: 2048
  vocabulary: 16000
  attention_dropout: 0.1
  activation_dropout: 0.1
optim:
  lr: 8e-5
  weight_decay: 0.0
  warmup_steps: 4000
  schedule: inverse_sqrt
trainer:
  monitor_subset: all  # as in the paper, this includes leaked validation dialogues
  max_epochs: 1000  # early stopping ends the run sooner

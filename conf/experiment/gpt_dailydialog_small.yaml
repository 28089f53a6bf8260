# @package _global_
# distilgpt2 for one epoch on DailyDialog, sized for a CPU.
defaults:
  - override /data: dailydialog
  - override /model: gpt

model:
  pretrained: distilbert/distilgpt2
  trim_vocabulary: true
optim:
  lr: 2.5e-4
  warmup_steps: 50
knn:
  tune_examples: 500
trainer:
  max_epochs: 1
  val_examples: 500
  val_replies: 0

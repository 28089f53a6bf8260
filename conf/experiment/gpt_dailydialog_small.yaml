# @package _global_
# Fine-tunes distilgpt2 for one epoch on DailyDialog, small enough for a CPU.
defaults:
  - /experiment/recipe/short_turns
  - override /data: dailydialog
  - override /model: gpt

data:
  source_tokens: 512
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

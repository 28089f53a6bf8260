# @package _global_
defaults:
  - override /optim: finetune

model:
  name: blenderbot
  pretrained: facebook/blenderbot-400M-distill
data:  # the model has only 128 positions
  source_tokens: 128
  utterance_tokens: 64

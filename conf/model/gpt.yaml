# @package _global_
# A causal language model. Set model.pretrained to use a different one.
defaults:
  - override /optim: causal

model:
  name: gpt
  pretrained: Qwen/Qwen2.5-0.5B-Instruct
  dropout: 0.0

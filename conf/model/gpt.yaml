# @package _global_
# Any causal language model.
defaults:
  - override /optim: causal

model:
  name: gpt
  pretrained: Qwen/Qwen2.5-0.5B-Instruct
  dropout: 0.0

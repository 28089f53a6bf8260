# @package _global_
defaults:
  - /experiment/recipe/small
  - override /model: hdld

trainer:
  max_epochs: 2

# @package _global_
defaults:
  - override /optim: likelihood
  - override /knn: none

model:
  name: prophetchat
  _target_: lightning_modules.methods.prophetchat.module.ProphetChat
  samples: null
  kept: null
  imagined_tokens: 40
  gate_steps: 200
  gate_lr: 3e-3

# HDLD's baseline: the same backbone, trained by likelihood alone.
defaults:
  - override /optim@_global_.optim: likelihood

name: transformer

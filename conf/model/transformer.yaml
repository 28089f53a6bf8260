# HDLD's baseline: the same backbone, trained by likelihood alone.
defaults:
  - override /optim: likelihood

name: transformer

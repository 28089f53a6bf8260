# HDLD's baseline: the same backbone, trained by maximum likelihood only.
defaults:
  - override /optim@_global_.optim: likelihood

name: transformer

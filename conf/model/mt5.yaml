defaults:
  - override /optim@_global_.optim: finetune

name: mt5
pretrained: google/mt5-base

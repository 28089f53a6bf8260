defaults:
  - override /optim@_global_.optim: finetune

name: bart
pretrained: facebook/bart-base

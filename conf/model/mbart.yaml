defaults:
  - override /optim@_global_.optim: finetune

name: mbart
pretrained: facebook/mbart-large-cc25

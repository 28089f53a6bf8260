defaults:
  - override /optim: finetune

name: mbart
pretrained: facebook/mbart-large-cc25

defaults:
  - override /optim: finetune

name: bart
pretrained: facebook/bart-base

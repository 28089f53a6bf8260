defaults:
  - override /optim: finetune

name: mt5
pretrained: google/mt5-base

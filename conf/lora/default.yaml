defaults:
  - override /optim@_global_.optim: lora

name: default
enabled: true

defaults:
  - override /optim@_global_.optim: likelihood

name: hdld
_target_: lightning_modules.methods.hdld.module.Hdld
inter: true
intra: true
cross: true
dual_layers: null
length_ratio: null

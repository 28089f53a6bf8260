defaults:
  - override /optim@_global_.optim: likelihood

name: adalabel
_target_: lightning_modules.methods.adalabel.AdaLabel

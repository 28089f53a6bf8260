defaults:
  - override /optim: likelihood

name: adalabel
_target_: lightning_modules.adalabel.AdaLabel

defaults:
  - override /optim@_global_.optim: likelihood

name: regdg
_target_: lightning_modules.methods.regdg.Regdg
imitation_weight: 2.0
least_difference: 0.01

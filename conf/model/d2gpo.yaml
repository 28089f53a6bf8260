defaults:
  - override /optim@_global_.optim: likelihood

name: d2gpo
_target_: lightning_modules.methods.d2gpo.D2gpo
alpha: 0.1
prior_temperature: 2.0
smoothing: 0.1
prior_ranks: null

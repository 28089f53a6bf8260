defaults:
  - recipe/preference

name: dpo
_target_: lightning_modules.methods.dpo.Dpo
beta: 0.1
nll_weight: 1.0

defaults:
  - override /optim@_global_.optim: likelihood

name: nexus
_target_: lightning_modules.methods.nexus.Nexus
embedding_size: null
utterance_size: null
context_size: null
decoder_size: null
code_size: 100
kl_warmup_steps: null
state_weight: 0.004
kl_weight: 0.01
prior_share: 0.5
code_trains_encoders: false

defaults:
  - override /optim@_global_.optim: likelihood

name: nexus
_target_: lightning_modules.rivals.nexus.Nexus
embedding_size: null
utterance_size: null
context_size: null
decoder_size: null
code_size: 100
kl_warmup_steps: null

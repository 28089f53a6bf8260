defaults:
  - override /optim@_global_.optim: likelihood

name: hred
_target_: lightning_modules.methods.hred.Hred
embedding_size: null
utterance_size: null
context_size: null
decoder_size: null

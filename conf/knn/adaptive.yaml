name: adaptive
_target_: retrieval.meta_k.MetaK
k: 32

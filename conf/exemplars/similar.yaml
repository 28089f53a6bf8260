name: similar
_target_: retrieval.exemplars.Similar

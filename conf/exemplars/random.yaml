name: random
_target_: retrieval.exemplars.Random

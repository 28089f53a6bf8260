name: mmi
_target_: retort.rerankers.mmi.Mmi
candidates: 16
backward: null
weight: null
length_bonus: null
tune_examples: 300

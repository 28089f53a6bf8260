name: mmi
_target_: retort.pipeline.systems.mmi.Mmi
candidates: 16
backward: null
weight: null
length_bonus: null
tune_examples: 300

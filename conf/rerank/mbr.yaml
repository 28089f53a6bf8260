name: mbr
_target_: retort.pipeline.systems.mbr.Mbr
candidates: 16
top_k: 20

name: mbr
_target_: retort.rerankers.mbr.Mbr
candidates: 16
top_k: 20

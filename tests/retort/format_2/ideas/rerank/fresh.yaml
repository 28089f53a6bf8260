name: fresh
_target_: fresh.Fresh
candidates: 4

name: calm
_target_: calm.Calm
strength: 0.1

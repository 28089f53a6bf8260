# For a preset's defaults list. On the command line, optim=adamw changes only optim.algorithm.
defaults:
  - scratch

algorithm: adamw

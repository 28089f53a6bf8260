# For a preset's defaults list. On the command line, optim=muon changes only optim.algorithm.
defaults:
  - scratch

algorithm: muon

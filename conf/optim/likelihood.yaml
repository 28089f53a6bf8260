defaults:
  - scratch

label_smoothing: 0.0

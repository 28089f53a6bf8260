early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: valid/novel_perplexity
  mode: min
  min_delta: 0.0
  patience: 3

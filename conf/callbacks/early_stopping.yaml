early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: valid/perplexity
  mode: min
  min_delta: 0.0
  patience: 3

model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: valid/perplexity
  mode: min
  save_top_k: 3

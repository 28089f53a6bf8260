model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: valid/novel_perplexity
  mode: min
  save_top_k: 3

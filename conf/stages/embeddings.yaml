embeddings:
  _target_: retort.stages.embeddings.Embeddings

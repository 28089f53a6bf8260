embeddings:
  _target_: retort.pipeline.stages.embeddings.Embeddings

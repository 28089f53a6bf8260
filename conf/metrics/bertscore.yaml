bertscore:
  _target_: evaluation.learned.bertscore.BertScore
  model: null
  layer: null
  batch_size: 64

bleurt:
  _target_: evaluation.learned.bleurt.Bleurt
  model: Elron/bleurt-base-512
  languages: [en]
  batch_size: 32

coherence:
  _target_: evaluation.learned.coherence.Coherence
  judge: null

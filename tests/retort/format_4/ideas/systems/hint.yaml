hint:
  _target_: hint.Hint

# @package _global_
# Fixed limits, so that a preset's figures do not depend on its corpus's longest turn.
data:
  utterance_tokens: 128
  source_tokens: 256
  future_tokens: 128
decode:
  max_tokens: 64

# @package _global_
# Fixed length limits, so that a preset's results do not depend on the longest turn in its corpus.
data:
  utterance_tokens: 128
  source_tokens: 256
  future_tokens: 128
decode:
  max_tokens: 64

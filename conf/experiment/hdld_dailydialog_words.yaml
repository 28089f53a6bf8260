# @package _global_
# The setup of DialoGPS, whose first authors are HDLD's. That HDLD had the same is an inference.
defaults:
  - hdld_dailydialog

model:
  scratch_tokens: words
  scratch_shape: fairseq
  vocabulary: 21800
optim:
  label_smoothing: 0.1

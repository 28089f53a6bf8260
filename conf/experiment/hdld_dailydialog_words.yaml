# @package _global_
# The setup of DialoGPS, which has the same first authors as HDLD.
# HDLD probably used this setup too, but its paper does not say so.
defaults:
  - hdld_dailydialog

model:
  scratch_tokens: words
  scratch_shape: fairseq
  vocabulary: 21800
optim:
  label_smoothing: 0.1

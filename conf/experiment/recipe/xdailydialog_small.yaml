# @package _global_
defaults:
  - /experiment/recipe/small
  - override /data: xdailydialog

data:
  utterance_tokens: 64
  source_tokens: 128

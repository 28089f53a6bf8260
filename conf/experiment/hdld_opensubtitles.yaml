# @package _global_
# HDLD on OpenSubtitles, with the paper's settings. For a baseline, add model=transformer or model=adalabel.
defaults:
  - recipe/hdld
  - override /data: opensubtitles

data:
  batch_size: 720
trainer:
  patience: 5

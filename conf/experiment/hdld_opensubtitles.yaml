# @package _global_
# Add model=transformer or model=adalabel for the baselines.
defaults:
  - recipe/hdld
  - override /data: opensubtitles

data:
  batch_size: 720
trainer:
  patience: 5

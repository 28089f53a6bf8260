# @package _global_
# Add model=transformer or model=adalabel for the baselines.
defaults:
  - recipe/hdld
  - override /data: dailydialog

data:
  batch_size: 128
trainer:
  patience: 10

# @package _global_
# HDLD on DailyDialog, with the paper's settings. For a baseline, add model=transformer or model=adalabel.
defaults:
  - recipe/hdld
  - override /data: dailydialog

data:
  batch_size: 128
trainer:
  patience: 10

# @package _global_
# HDLD on DailyDialog, small enough for a CPU.
defaults:
  - recipe/hdld_small
  - override /data: dailydialog

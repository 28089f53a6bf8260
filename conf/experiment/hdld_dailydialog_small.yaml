# @package _global_
# Sized for a CPU.
defaults:
  - recipe/hdld_small
  - override /data: dailydialog

# @package _global_
# HDLD on OpenSubtitles, small enough for a CPU.
defaults:
  - recipe/hdld_small
  - override /data: opensubtitles

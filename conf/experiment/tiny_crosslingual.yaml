# @package _global_
defaults:
  - recipe/xdailydialog_small

data:
  tasks: [zh-en]
model:
  vocabulary: 8000

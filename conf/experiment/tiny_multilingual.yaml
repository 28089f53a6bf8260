# @package _global_
defaults:
  - recipe/xdailydialog_small

data:
  tasks: [en-en, it-it, zh-zh]
model:
  vocabulary: 8000

# @package _global_
defaults:
  - recipe/xdailydialog_small

data:
  tasks: [en-en]

# @package _global_
defaults:
  - recipe/mt5

data:
  tasks: [en-de]

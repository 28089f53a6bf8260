# @package _global_
defaults:
  - recipe/mbart

data:
  tasks: [zh-zh]

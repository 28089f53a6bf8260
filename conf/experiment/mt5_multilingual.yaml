# @package _global_
defaults:
  - recipe/mt5

data:
  tasks: [de-de, en-en, it-it, zh-zh]

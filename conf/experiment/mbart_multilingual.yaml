# @package _global_
defaults:
  - recipe/mbart

data:
  tasks: [de-de, en-en, it-it, zh-zh]

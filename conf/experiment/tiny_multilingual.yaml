# @package _global_
defaults:
  - recipe/xdailydialog_small

data:
  tasks: [en-en, it-it, zh-zh]
model:
  vocabulary: 8000
trainer:
  max_steps: 834  # one task's epoch in the other two presets, so a third of the examples

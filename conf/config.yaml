# The default values are in schema.py. This file chooses the default of each group.
defaults:
  - schema
  - _self_
  - optim: scratch
  - decode: greedy
  - trainer: default
  - knn: tuned
  - data: demo
  - model: tiny
  - lora: none
  - exemplars: none
  - rerank: none
  - conversations: none
  - systems: none
  - stages: none
  - metrics: none
  - callbacks: none
  - logger: csv
  - experiment: null

# The defaults themselves are in schema.py.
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
  - systems: none
  - stages: none
  - metrics: none
  - callbacks: none
  - logger: csv
  - experiment: null

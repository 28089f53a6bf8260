# The defaults themselves are in schema.py.
defaults:
  - schema
  - _self_
  - optim: scratch
  - decode: greedy
  - trainer: default
  - data: demo
  - model: tiny
  - lora: none
  - knn: tuned
  - rerank: none
  - metrics: none
  - callbacks: none
  - logger: csv
  - experiment: null

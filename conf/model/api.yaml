# @package _global_
# A model on a server that speaks OpenAI's chat protocol. Nothing is trained. Set model.url and model.id.
defaults:
  - override /knn: none

model:
  name: api
  _target_: retort.pipeline.systems.api.ApiModel
  url: null
  id: null
  instruction: null
  context_turns: null
  alternate_roles: false
  fallback_reply: null
  concurrency: 8
  timeout: 60
  retries: 5
  extra_body: {}

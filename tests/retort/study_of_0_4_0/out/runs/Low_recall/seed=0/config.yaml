name: Low recall seed=0
seed: 0
run_dir: /study/out/runs/Low_recall/seed=0
resume: false
experiment_name: null
config_dir: /study/ideas
data:
  name: custom
  reader: datamodules.corpora.custom.read
  root: /study/chats
  tasks:
  - en-en
  turns: all
  limit: null
  test_examples: null
  references: null
  split_seed: 0
  dedupe: false
  leak_threshold: 0.25
  labels: false
  test_labels: true
  label_dropout: 0.1
  source_tokens: null
  future_tokens: null
  utterance_tokens: null
  rigid_cuts: false
  batch_size: 4
  batch_tokens: null
  device_tokens: null
  language: en
  respond_as: null
  dialogue_column: dialogue_id
  text_column: text
  speaker_column: speaker
  turn_column: turn
  time_column: null
  day_first: null
  pause: null
  id_column: null
  parent_column: null
  context_column: context
  response_column: response
  label_column: null
  messages_key: messages
  persona_key: null
  grounding_key: null
  select: null
  separator: __eou__
  markers: refuse
  quotes: null
  format: auto
  encoding: null
model:
  name: adalabel
  _target_: lightning_modules.adalabel.AdaLabel
  pretrained: null
  trim_vocabulary: false
  width: 8
  layers: 1
  heads: 2
  feed_forward: 8
  vocabulary: 300
  scratch_tokens: subwords
  scratch_shape: mbart
  dropout: 0.1
  attention_dropout: 0.0
  activation_dropout: 0.0
  gradient_checkpointing: false
lora:
  name: none
  enabled: false
  rank: 16
  alpha: 32.0
  dropout: 0.0
  targets: null
optim:
  lr: 0.003
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.01
  warmup_steps: null
  max_warmup_steps: 100
  schedule: linear
  label_smoothing: 0.0
knn:
  name: paper
  enabled: true
  _target_: retrieval.interpolation.Interpolation
  k: 16
  weight: 0.2
  temperature: 10.0
  tune_on: novel
  tune_examples: 2000
  index: auto
  probes: 32
  rerank: 0
  key_layer: final
  transform: none
  key_width: 8
  key_dtype: float16
  dialogues: null
  tasks: null
  max_k: 64
  by_distance: false
exemplars:
  name: none
  _target_: null
  count: 2
  train: false
decode:
  beams: 1
  length_penalty: 1.0
  top_k: null
  top_p: null
  temperature: null
  seed: null
  max_tokens: 3
  min_tokens: 0
  no_repeat_ngram: 0
  repetition_penalty: 1.0
  batch_size: 128
rerank:
  name: none
  _target_: null
  candidates: 8
systems: {}
stages: {}
metrics:
  counted:
    _target_: counted.Counted
    words: /study/words.txt
callbacks: {}
trainer:
  accelerator: cpu
  devices: '1'
  num_nodes: 1
  strategy: auto
  timeout_seconds: 1800.0
  precision: auto
  max_epochs: null
  max_steps: 3
  max_time: null
  gradient_clip_val: 1.0
  val_check_interval: null
  val_examples: null
  val_replies: 0
  monitor: perplexity
  monitor_subset: novel
  patience: 3
  checkpoint_minutes: 30.0
  log_every_n_steps: 10
  enable_progress_bar: true
  deterministic: false
  fast_dev_run: 0
  profiler: null
  detect_anomaly: false
  compile: false
logger:
  name: csv
  project: retort
  entity: null
  group: study
  job_type: Low recall
  offline: false
  log_text: null
  log_model: false

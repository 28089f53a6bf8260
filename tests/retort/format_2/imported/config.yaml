name: replies-demo
seed: 0
run_dir: imported
resume: false
experiment_name: null
config_dir: null
data:
  name: demo
  reader: datamodules.corpora.demo.read
  root: null
  tasks:
  - en-en
  turns: all
  limit: 3
  test_examples: null
  split_seed: 0
  dedupe: false
  leak_threshold: 0.25
  labels: true
  label_dropout: 0.1
  source_tokens: 256
  future_tokens: 128
  utterance_tokens: 128
  batch_size: null
  batch_tokens: 512
  device_tokens: 4096
model:
  name: replies
  _target_: lightning_modules.seq2seq.Seq2Seq
  pretrained: null
  trim_vocabulary: true
  width: 96
  layers: 1
  heads: 4
  feed_forward: 256
  vocabulary: 2000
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
  lr: 0.005
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.01
  warmup_steps: 100
  schedule: linear
  label_smoothing: 0.1
knn:
  name: none
  enabled: false
  k: null
  weight: null
  temperature: null
  adaptive: false
  tune_on: clean
  tune_examples: null
  index: auto
  probes: 16
  rerank: 3
  key_layer: final
  key_dtype: float16
decode:
  beams: 1
  length_penalty: 1.0
  top_k: null
  top_p: null
  temperature: null
  seed: null
  max_tokens: 64
  min_tokens: 0
  no_repeat_ngram: 0
  repetition_penalty: 1.0
  batch_size: 128
rerank:
  name: none
  _target_: null
  candidates: 8
metrics:
  coherence:
    _target_: evaluation.learned.coherence.Coherence
    judge: judge
callbacks: {}
trainer:
  accelerator: auto
  devices: '1'
  num_nodes: 1
  strategy: auto
  timeout_seconds: 1800.0
  precision: auto
  max_epochs: 8
  max_steps: null
  max_time: null
  gradient_clip_val: 1.0
  val_check_interval: 400
  val_examples: null
  val_replies: 25
  monitor: perplexity
  monitor_subset: all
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
  offline: false
  log_text: true
  log_model: false

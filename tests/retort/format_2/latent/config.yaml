name: latent-demo
seed: 0
run_dir: latent
resume: false
experiment_name: null
config_dir: ideas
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
  labels: false
  label_dropout: 0.1
  source_tokens: 256
  future_tokens: 128
  utterance_tokens: 128
  batch_size: 8
  batch_tokens: null
  device_tokens: 4096
model:
  name: latent
  _target_: latent.Latent
  pretrained: null
  trim_vocabulary: true
  width: 8
  layers: 1
  heads: 1
  feed_forward: 8
  vocabulary: 350
  dropout: 0.1
  attention_dropout: 0.0
  activation_dropout: 0.0
  gradient_checkpointing: false
  size: 2
  kl_weight: 0.1
lora:
  name: none
  enabled: false
  rank: 16
  alpha: 32.0
  dropout: 0.0
  targets: null
optim:
  lr: 0.02
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.01
  warmup_steps: 2
  schedule: linear
  label_smoothing: 0.1
knn:
  name: tuned
  enabled: true
  k: null
  weight: 0.6
  temperature: null
  adaptive: false
  tune_on: clean
  tune_examples: null
  index: exact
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
  max_tokens: 6
  min_tokens: 0
  no_repeat_ngram: 0
  repetition_penalty: 1.0
  batch_size: 128
rerank:
  name: fresh
  _target_: fresh.Fresh
  candidates: 4
metrics:
  questions:
    _target_: questions.Questions
callbacks: {}
trainer:
  accelerator: cpu
  devices: '1'
  num_nodes: 1
  strategy: auto
  timeout_seconds: 1800.0
  precision: auto
  max_epochs: null
  max_steps: 4
  max_time: null
  gradient_clip_val: 1.0
  val_check_interval: 400
  val_examples: null
  val_replies: 0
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

settings:
  data: custom
  data.root: chats
  data.batch_size: '4'
  model.width: '8'
  model.layers: '1'
  model.heads: '2'
  model.feed_forward: '16'
  model.vocabulary: '300'
  decode.max_tokens: '6'
  decode.min_tokens: '2'
  optim.warmup_steps: '2'
  trainer.max_steps: '6'
  trainer.val_check_interval: '2'
  trainer.val_replies: '0'
  trainer.log_every_n_steps: '1'
  trainer.accelerator: cpu
seeds:
- 0
- 1
rows:
  Plain:
    knn: none
  kNN:
    knn.weight: 0.5
    knn.tune_on: all
    knn.key_width: 8
claims:
- better: kNN
  than: Plain
  in:
  - f1_gain
  - bits_per_byte

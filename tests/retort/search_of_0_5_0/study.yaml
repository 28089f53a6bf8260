settings:
  data: custom
  data.root: chats
  data.batch_size: 4
  model.width: 8
  model.layers: 1
  model.heads: 2
  model.feed_forward: 16
  model.vocabulary: 320
  knn: none
  decode.max_tokens: 4
  optim.warmup_steps: 2
  trainer.max_steps: 6
  trainer.val_replies: 0
  trainer.accelerator: cpu
rows:
  Plain: {}
  Tuned:
    search:
      optim.lr:
      - 1e-5
      - 2e-2
      - 1e30
claims:
- better: Tuned
  than: Plain
  in: bits_per_byte
  subset: all

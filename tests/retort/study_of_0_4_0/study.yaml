settings:
  data: custom
  data.root: chats
  data.batch_size: 4
  model: adalabel
  model.width: 8
  model.layers: 1
  model.heads: 2
  model.feed_forward: 8
  model.vocabulary: 300
  decode.max_tokens: 3
  trainer.max_steps: 3
  trainer.val_replies: 0
  trainer.accelerator: cpu
  metrics.counted._target_: counted.Counted
  metrics.counted.words: words.txt
rows:
  Plain: {knn: none}
  Low recall: {knn: paper, knn.index: auto, knn.key_width: 8}
  Other tool: {replies: replies.txt}

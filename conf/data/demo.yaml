# @package _global_
data:
  name: demo
  reader: datamodules.corpora.demo.read
  tasks: [de-de, en-en, it-it, zh-zh]
  batch_tokens: 512

# A smaller model than real data gets, so that two cores finish in two minutes.
model:
  width: 64
  layers: 1
  feed_forward: 128
  vocabulary: 2200
optim:
  lr: ${if_set:${model.pretrained},5e-5,5e-3}
trainer:
  max_epochs: 5
  val_check_interval: 400
  val_replies: 25

# @package _global_
data:
  name: demo
  reader: datamodules.corpora.demo.read
  tasks: [de-de, en-en, it-it, zh-zh]
  batch_tokens: 512

# A small model, so that the demo finishes in two minutes on two cores.
# A single wide layer quickly learns to copy words from the context.
model:
  width: 128
  layers: 1
  heads: 8
  feed_forward: 64
  vocabulary: 1850
optim:
  lr: ${if_set:${model.pretrained},5e-5,3e-3}
trainer:
  max_epochs: 6
  val_check_interval: 400
  val_replies: 25

# @package _global_
# The defaults of every method that learns from preference pairs.
model:
  dropout: 0.0  # dropout would add noise to the comparison with the reference model
optim:
  lr: ${if_set:${lora.enabled},1e-4,1e-5}  # lower than for fine-tuning, since the model should change little
  label_smoothing: 0.0
trainer:
  max_epochs: 3
  monitor: preference_loss

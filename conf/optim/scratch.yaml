# For a small model trained from scratch. A pretrained model gets a lower learning rate,
# because the high rate would destroy its weights.
lr: ${if_set:${model.pretrained},5e-5,3e-3}

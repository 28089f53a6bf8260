# For a small model trained from scratch. A pretrained backbone would not survive the higher rate.
lr: ${if_set:${model.pretrained},5e-5,3e-3}

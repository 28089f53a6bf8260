lr: 5e-5
max_warmup_steps: 200

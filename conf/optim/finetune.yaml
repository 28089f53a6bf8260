lr: 5e-5
warmup_steps: 200

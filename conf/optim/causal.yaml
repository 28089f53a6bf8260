lr: 5e-5
warmup_steps: 100
label_smoothing: 0.0

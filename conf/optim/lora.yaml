lr: 3e-4
warmup_steps: 100
label_smoothing: 0.0

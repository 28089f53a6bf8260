lr: 3e-4
label_smoothing: 0.0

lr: 5e-5
label_smoothing: 0.0

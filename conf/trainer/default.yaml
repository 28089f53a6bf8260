# One device: the best that is present.
devices: 1

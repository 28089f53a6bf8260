"""The training methods, their backbones, and decoding."""

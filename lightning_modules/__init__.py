"""The training methods, the backbone they share, and decoding."""

"""The systems that HDLD's paper compares it with, apart from the Transformer and AdaLabel."""

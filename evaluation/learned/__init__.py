"""Metrics that use a neural network. Each is imported only when a run asks for it."""

"""Loggers for a run's curves and scores: local files, TensorBoard and W&B."""

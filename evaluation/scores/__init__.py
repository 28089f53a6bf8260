"""The built-in metrics and baselines, and their scores on each subset of the test examples."""

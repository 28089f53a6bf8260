"""The built-in scores and baselines, on all test examples and on each subset."""

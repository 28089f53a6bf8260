"""Metrics, baselines and significance tests for dialogue replies."""

"""Confidence intervals and significance tests, from statistics per dialogue."""

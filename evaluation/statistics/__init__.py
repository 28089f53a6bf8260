"""Confidence intervals and significance tests, computed from per-dialogue statistics."""

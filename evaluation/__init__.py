"""Scores, baselines and significance: strings in, numbers out."""

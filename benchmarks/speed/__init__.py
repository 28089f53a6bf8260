"""Retort against the stock tools. `benchmarks/run.py` runs these."""

"""Speed comparisons between Retort and the stock tools, which `benchmarks/run.py` runs."""

"""Training utilities: the optimiser, memory limits, distributed ranks and checkpoint files."""

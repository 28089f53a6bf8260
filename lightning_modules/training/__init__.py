"""What every method's training needs: the optimiser, memory limits, ranks and checkpoint files."""

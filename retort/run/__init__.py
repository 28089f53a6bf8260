"""A run: its folder, what its stages and systems declare, the runner, and older formats."""

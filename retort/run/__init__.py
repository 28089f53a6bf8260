"""A run on disk: its folder, its record and its systems."""

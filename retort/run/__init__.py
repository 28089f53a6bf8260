"""A run: its folder, its contents, the base classes of its stages and systems, and earlier formats."""

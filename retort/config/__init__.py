"""Turning command-line arguments into validated settings."""

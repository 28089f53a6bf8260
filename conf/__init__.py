"""Hydra config groups and their typed schema."""

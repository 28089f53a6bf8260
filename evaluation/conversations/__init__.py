"""Whole conversations that a system held with itself or with a partner, and their scores."""

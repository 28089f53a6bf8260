"""Backbones: the networks that a method trains."""

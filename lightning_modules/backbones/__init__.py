"""Backbones: the language models that Retort trains."""

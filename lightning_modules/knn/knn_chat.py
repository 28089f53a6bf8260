"""This module goes once its callers have moved."""

from lightning_modules.knn.generator import keyed

__all__ = ["keyed"]

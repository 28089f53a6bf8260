"""This module goes once its callers have moved."""

from lightning_modules.knn.evidence import Explanation

__all__ = ["Explanation"]

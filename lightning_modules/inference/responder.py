"""This module goes once its callers have moved."""

from lightning_modules.inference.generator import Responder

__all__ = ["Responder"]

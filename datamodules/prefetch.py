"""Moved to `datamodules.datamodule`."""

from datamodules.datamodule import built_ahead

__all__ = ["built_ahead"]

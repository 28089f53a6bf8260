"""Moved to `datamodules.examples`."""

from datamodules.examples import TrainingLabels

__all__ = ["TrainingLabels"]

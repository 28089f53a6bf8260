"""Moved to `datamodules.datamodule`."""

from datamodules.datamodule import BatchSpec, SplitLoader, TrainingSteps, place

__all__ = ["BatchSpec", "SplitLoader", "TrainingSteps", "place"]

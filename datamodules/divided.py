"""Moved to `datamodules.examples`."""

from datamodules.examples import DividedCorpus

__all__ = ["DividedCorpus"]

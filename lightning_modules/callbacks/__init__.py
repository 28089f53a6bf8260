"""Lightning callbacks for checkpoints, training curves, scores and datastores."""

from lightning_modules.callbacks.build_index import BuildIndex

__all__ = ["BuildIndex"]

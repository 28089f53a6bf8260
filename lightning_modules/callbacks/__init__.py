"""What happens around the steps: checkpoints, scores, datastores, progress."""

from lightning_modules.callbacks.build_index import BuildIndex

__all__ = ["BuildIndex"]

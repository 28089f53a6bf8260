"""What happens around the steps: checkpoints, scores, datastores, progress."""

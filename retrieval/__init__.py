"""The datastore, nearest-neighbour search and kNN mixing. This package works on tensors, not on models."""

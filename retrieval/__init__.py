"""The datastore, its search and the kNN mixture: tensors in, tensors out."""

"""Finding checkpoints, and reading any family and file format into one set of tensors."""

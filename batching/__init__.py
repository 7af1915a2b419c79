"""Which tokens run in which step. No tensors here: only lengths, pages and lists of ids."""

"""Which tokens run in which step. No tensors here: only lengths, slots and lists of ids."""

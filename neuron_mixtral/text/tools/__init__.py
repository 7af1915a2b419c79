"""Tool calls: what a caller offers, how each model is told of it, and what it writes back."""

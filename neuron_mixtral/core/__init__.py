"""Plain records, and the small helpers that every other package shares."""

"""Checks a backend against the CPU, from single operations up to a whole checkpoint."""

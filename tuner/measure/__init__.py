"""Compiles, checks and times configs in child processes."""

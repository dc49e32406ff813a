"""Compiles, checks and times configs in child processes. Start with interface.py. Nothing here imports the search."""

"""Compiles configs for a GPU that need not be present, and reads what each would use."""

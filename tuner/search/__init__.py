"""Finds each shape's fastest correct config."""

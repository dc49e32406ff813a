"""Shapes from the files and models that users have. docs/shapes.md describes the formats."""

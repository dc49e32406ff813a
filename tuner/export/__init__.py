"""Turns stored winners into tables. docs/tables.md has the format."""

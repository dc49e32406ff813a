"""Turns stored winners into tables of pinned configs, and checks tables again later. docs/tables.md has the format."""

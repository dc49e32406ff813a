"""Attention: ops, templates, launchers and references."""

"""Recorded landscapes, and searches replayed against them."""

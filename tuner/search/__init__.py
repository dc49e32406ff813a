"""Finds each shape's fastest correct config. scheduler.py spreads shapes over devices, and loop.py tunes one shape."""

"""Intel GPUs. docs/xpu.md says which parts have been checked, and how."""

"""Fused GEMM: op, template, launcher and reference."""

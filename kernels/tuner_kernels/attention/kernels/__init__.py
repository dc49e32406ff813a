"""Attention's Triton kernels. They import only Triton and other device code, so they compile without torch."""

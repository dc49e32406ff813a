"""Host and device code that the kernels share."""

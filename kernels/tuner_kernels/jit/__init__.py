"""Device code. These modules import only triton and each other, so a toolchain without torch can compile them."""

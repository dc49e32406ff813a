"""The fused GEMM. A call goes from op.py through templates.py and launch.py to kernel.py."""

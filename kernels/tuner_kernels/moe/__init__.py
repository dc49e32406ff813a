"""The grouped GEMM and the mixture-of-experts layer. A call goes from op.py through templates.py to launch.py."""

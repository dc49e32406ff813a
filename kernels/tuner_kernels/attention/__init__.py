"""Attention. A call goes from its op (dense.py, varlen.py, decode.py, sparse.py) through templates.py and launch.py
to kernels/."""

"""The built-in templates, by name."""

from tuner_kernels.attention.decode_template import attn_decode
from tuner_kernels.attention.dense import attn
from tuner_kernels.attention.sparse_template import attn_sparse
from tuner_kernels.attention.varlen_template import attn_varlen
from tuner_kernels.gemm.template import gemm

TEMPLATES = {template.name: template for template in (attn, attn_varlen, attn_decode, attn_sparse, gemm)}

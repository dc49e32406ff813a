"""The built-in templates, by name."""

from tuner_kernels.attention.dense import attn
from tuner_kernels.gemm.template import gemm

TEMPLATES = {template.name: template for template in (attn, gemm)}

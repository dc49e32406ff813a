"""Digests of what the built-in kernels hand to a GPU: Triton IR, compile options, grids and launch arguments.

After raising a template's version, record them with each supported Triton: python -m tests.kernels.generated_code
"""

import hashlib
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

RECORD = Path(__file__).with_suffix(".json")

# Shapes and knobs that reach the branches that a search measures. Options that only the ops pass, such as left padding,
# are in no stored result. A kernel that is not listed is recorded with its example shape and its default config.
ATTENTION = {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 2, "PEEL": 1}
GEMM = {"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 2, "GROUP_M": 8}
GEMM |= {"PERSISTENT": 0, "SUBTILE": 1, "SPLIT_K": 1}
GROUPED = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 2, "GROUP_M": 8}
BACKWARD = ATTENTION | {"DQ_BLOCK_M": 32, "DQ_BLOCK_N": 64, "ATOMIC": 0, "SPLITS": 1}
CASES = {
    "attn": [
        ("b=2,h=4,hkv=2,s=300,d=64,causal=1", ATTENTION),
        ("h=2,sq=100,sk=300,d=40,dv=128,window=70,softcap=30,dtype=fp32", ATTENTION | {"PEEL": 0}),
    ],
    "attn-varlen": [
        ("lengths=70/0/33,h=2,d=64,mask=causal,window=40", ATTENTION),
        ("lengths=70/0/33,h=2,d=64,page=64", ATTENTION | {"PEEL": 0}),
        ("lengths=70/0/33,h=2,d=64,mask=tags-upper", ATTENTION),
        ("lengths=70/0/33,h=2,d=64,page=64,dtype=fp8", ATTENTION),
    ],
    "attn-decode": [
        ("b=2,h=4,hkv=1,sk=512,d=64", ATTENTION | {"PACK": 1, "SPLITS": 4, "PEEL": 0}),
        ("b=2,h=4,hkv=1,sk=512,d=64,page=64", ATTENTION | {"PACK": 0, "SPLITS": 1, "PEEL": 0}),
        ("b=2,h=4,hkv=1,sk=512,d=64,dtype=fp8", ATTENTION | {"PACK": 1, "SPLITS": 1, "PEEL": 0}),
    ],
    "attn-sparse": [("h=2,hkv=1,sq=3,sk=256,d=64,local=1,stride=2,rotary=1", ATTENTION | {"SPLITS": 2})],
    "attn-bwd": [
        ("b=2,h=4,hkv=2,s=300,d=64,causal=1", BACKWARD | {"ATOMIC": 1, "SPLITS": 2}),
        ("h=2,sq=100,sk=300,d=40,dv=128,window=70,softcap=30", BACKWARD | {"PEEL": 0}),
    ],
    "attn-varlen-bwd": [("lengths=70/0/33,h=2,d=64,mask=tags-upper", BACKWARD | {"PEEL": 0})],
    "gemm": [
        ("256x256x264,bias=1,act=gelu_tanh,residual=1", GEMM | {"PERSISTENT": 1, "SUBTILE": 2}),
        ("256x256x512,act=swiglu,bias=1", GEMM | {"SUBTILE": 4}),
        ("256x256x512,act=swiglu,dtype=int8,scales=tensor,layout=nn", GEMM | {"SPLIT_K": 2}),
        ("256x256x512,act=relu,dtype=fp8,scales=row", GEMM),
        ("256x256x512,b=2,act=gelu,pre=exp,dtype=tf32,layout=tn", GEMM),
        ("2147483647x16x16", GEMM),
    ],
    "grouped-gemm": [
        ("256x256x264x3,layout=nn", GROUPED),
        ("256x256x512x3,dtype=fp8,scales=row", GROUPED),
        ("256x256x512x3,dtype=fp8,scales=block", GROUPED),
    ],
    "moe": [
        ("600x256x128x3x2", GROUPED | {"GATHER": 0}),
        ("8x256x192x3x2,act=geglu,dtype=fp8,scales=block", GROUPED | {"GATHER": 1}),
    ],
}
# The Gluon kernel has a digest of its own, so that the portable kernel's is the same as in earlier releases.
HOPPER = {"BLOCK_N": 128, "num_stages": 2, "WARP_SPECIALIZE": 1, "CONSUMERS": 2, "PERSISTENT": 1, "L2_MIB": 16}
HOPPER_CASES = {
    "attn": ("b=2,h=4,hkv=2,s=300,d=128,causal=1", HOPPER),
    "attn-varlen": ("lengths=70/0/33,h=2,d=64,window=40,softcap=30", HOPPER | {"CONSUMERS": 3, "PERSISTENT": 0}),
}
# The GEMM's block scales have their own digest too, since no release had them.
BLOCK_SCALE_CASES = [
    ("256x256x512,dtype=fp8,scales=block", GEMM | {"BLOCK_N": 128, "BLOCK_K": 128, "LOADS": "tma"}),
    ("256x200x512,dtype=fp8,scales=block,act=swiglu", GEMM | {"SPLIT_K": 2, "LOADS": "pointers"}),
]
STYLES = {"cuda": ["pointers", "tma"], "hip": ["pointers", "descriptors"], "xpu": ["pointers", "descriptors"]}
TARGETS = {"cuda": "cuda:90", "hip": "hip:gfx942", "xpu": "xpu:pvc"}


def digests(names=None):
    """Return {kernel: {backend: {"version", "digest"}}}, by default for every kernel. It needs TRITON_INTERPRET=0."""
    from triton.backends.compiler import GPUTarget

    from tuner.backends import typical_card
    from tuner.backends.triton_hooks import compile_for, intercepted
    from tuner.benchmark.compile_worker import meta_inputs
    from tuner.workloads import shapes
    from tuner_kernels.attention.warp_specialized import fixed_knobs
    from tuner_kernels.registry import TEMPLATES
    from tuner_kernels.runtime.launch_options import GRF_MODE
    from tuner_kernels.version import template_version

    def cases_of(name, backend):
        template = TEMPLATES[name]
        if name not in CASES:
            shape = shapes.complete(template, template.example)
            default = template.default_for(shape, typical_card(TARGETS[backend]))
            # Only Intel's backend, which is not installed here, accepts that option.
            return [(shape, {knob: value for knob, value in default.items() if knob != GRF_MODE})]
        cases = [
            (shapes.parse(template, text), config | {"LOADS": style})
            for text, config in CASES[name]
            for style in STYLES[backend]
        ]
        if (name, backend) == ("gemm", "cuda"):
            cases.append((cases[0][0], cases[0][1] | {"APPROX": 1}))
        return cases

    def describe(name, shape, config):
        template, launches = TEMPLATES[name], []
        inputs = meta_inputs(template.inputs, shape)
        with intercepted(lambda kernel, kwargs, run: launches.append(_launch(kernel, kwargs, run))):
            template.launch(config, *inputs)
        return launches

    def entry(name, backend, cases):
        digest = hashlib.sha256(repr([describe(name, *case) for case in cases]).encode()).hexdigest()[:16]
        return {"version": template_version(TEMPLATES[name], backend), "digest": digest}

    found = {name: {} for name in names or TEMPLATES}
    for backend in TARGETS:
        # Triton's front end is the same for AMD and Intel, whose backend is not installed here.
        compile_for(GPUTarget("cuda", 90, 32) if backend == "cuda" else GPUTarget("hip", "gfx942", 64))
        with mock.patch("triton.compiler.compile", _compile_to_ttir):
            for name in found:
                found[name][backend] = entry(name, backend, cases_of(name, backend))
                if name == "gemm":
                    cases = [(shapes.parse(TEMPLATES[name], text), config) for text, config in BLOCK_SCALE_CASES]
                    found[name][f"{backend} with block scales"] = entry(name, backend, cases)
                if backend == "cuda" and name in HOPPER_CASES:
                    text, config = HOPPER_CASES[name]
                    case = shapes.parse(TEMPLATES[name], text), config | fixed_knobs(config["CONSUMERS"])
                    found[name]["cuda with Gluon"] = entry(name, backend, [case])
    return found


def _launch(kernel, kwargs, run):
    compiled = run(warmup=True)
    given = dict(zip(kernel.arg_names, run.args[1:], strict=False)) | kwargs
    arguments = [_argument(given[each.name]) for each in kernel.params if not each.is_constexpr]
    return compiled.ttir, compiled.options, run.keywords["grid"], [each for each in arguments if each is not None]


def _argument(value):
    if hasattr(value, "block_shape"):
        return list(value.shape), list(value.strides), list(value.block_shape)
    return (tuple(value.shape), value.stride()) if hasattr(value, "data_ptr") else value


def _compile_to_ttir(source, target, options):
    """Triton's first stage. Helpers are inlined by then, so no name of ours is left but the kernel's."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    backend, context, stages = make_backend(target), ir.context(), {}
    parsed = backend.parse_options(dict(options))
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, parsed, source.language)
    codegen = backend.get_codegen_implementation(parsed)
    first_stage = next(iter(stages.values()))
    module = first_stage(source.make_ir(target, parsed, codegen, backend.get_module_map(), context), {})
    kept = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "launch_pdl")
    ttir = re.sub(r"tt\.func public @\w+", "tt.func", module.str_nodebug())
    return SimpleNamespace(ttir=_inline_constants(ttir), options=[options.get(name) for name in kept])


def _inline_constants(ttir):
    """Write each constant where it is used. Their order and names change when code only moves into a helper."""
    definition = re.compile(r"^ *(%[\w-]+) = arith\.constant (.*)\n", re.MULTILINE)
    values = dict(definition.findall(ttir))
    return re.sub(r"%[\w-]+", lambda name: values.get(name[0], name[0]), definition.sub("", ttir))


def unversioned_changes(recorded, found):
    """The kernels and backends whose code differs from what was recorded under the same version."""
    return [
        f"{name} on {backend}"
        for name, backends in found.items()
        for backend, now in backends.items()
        if (then := recorded.get(name, {}).get(backend)) and then["version"] == now["version"] and then != now
    ]


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "0"
    import triton

    record, found = json.loads(RECORD.read_text()), digests()
    if changed := unversioned_changes(record.get(triton.__version__, {}), found):
        sys.exit(f"The code of {', '.join(changed)} has changed: raise the template's `version` or `revisions` first.")
    RECORD.write_text(json.dumps(record | {triton.__version__: found}, indent=1, sort_keys=True) + "\n")

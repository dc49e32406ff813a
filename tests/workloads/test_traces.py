"""Shapes from a real PyTorch profiler trace, and from oneDNN's verbose log."""

import contextlib
import gzip
import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.support import tuner
from tuner.workloads import input_file, profiler_trace, shapes
from tuner_kernels.registry import TEMPLATES


def read(path, *options):
    result = tuner("shapes", "--shapes", path, *options, "--json")
    assert result.exit_code == 0, result.stderr
    return [(each["shape"], each["count"]) for each in json.loads(result.stdout)], result.stderr


def expected(*entries):
    return [(shapes.parse(TEMPLATES[kernel], text), count) for kernel, text, count in entries]


def profile(path, work, record_shapes=True):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes) as run:
        work()
    run.export_chrome_trace(str(path))
    return path


def test_a_real_trace_counts_each_call_once(tmp_path, monkeypatch):
    x, w, q = torch.ones(2, 8, 32), torch.ones(16, 32), torch.ones(2, 4, 24, 16)

    def work():
        linear(x, w, w[:, 0]), linear(x, w, w[:, 0]), x[0] @ w.T.contiguous(), torch.bmm(x, x.mT)
        torch.addmm(torch.ones(8, 16), x[0], w.T), x[0].double() @ w.T.double(), x[0, :0] @ w.T
        sdpa(q, q[:, :2], q[:, :2], is_causal=True, enable_gqa=True)
        with sdpa_kernel(SDPBackend.MATH):
            [sdpa(q[:, :, :1], q[:, :, :keys], q[:, :, :keys]) for keys in range(15, 21)]
        with torch.autocast("cpu"):
            linear(x, w)

    wanted = expected(
        ("gemm", "16x16x32,bias=1,dtype=fp32", 2),
        ("gemm", "8x16x32,layout=nn,dtype=fp32", 1),
        ("gemm", "8x8x32,b=2,dtype=fp32", 1),
        ("gemm", "8x16x32,residual=1,dtype=fp32", 1),
        ("attn", "2x4x24x16,hkv=2,causal=1,dtype=fp32", 1),
        ("attn-decode", "2x4x16x16,dtype=fp32", 2),
        ("attn-decode", "2x4x20x16,dtype=fp32", 4),
        ("gemm", "16x16x32,dtype=bf16", 1),
    )
    path = profile(tmp_path / "trace.json", work)
    found, notes = read(path)
    assert found == wanted and "no kernel for double" in notes and "an empty tensor" in notes
    assert read(path, "--kernel", "attn")[0] == wanted[4:5]

    monkeypatch.setattr(profiler_trace, "_CHUNK_CHARACTERS", 4096)
    (packed := tmp_path / "trace.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read(packed)[0] == wanted
    monkeypatch.setattr(input_file, "MAX_LOG_BYTES", packed.stat().st_size + 1)
    assert "over the limit" in tuner("shapes", "--shapes", packed).stderr


def test_a_trace_tells_the_kind_of_scales_from_their_sizes(tmp_path):
    a, b = (torch.empty(rows, 256, dtype=torch.float8_e4m3fn, device="meta") for rows in (16, 384))

    def work():
        for sizes in ([(), ()], [(16, 1), (1, 384)], [(16, 2), (2, 3)], [(16, 2), (2, 384)]):
            # The profiler records a call before torch checks whether this device takes such scales.
            with contextlib.suppress(RuntimeError):
                torch._scaled_mm(
                    a, b.T, *(torch.empty(each, device="meta") for each in sizes), None, None, torch.bfloat16
                )

    found, notes = read(profile(tmp_path / "trace.json", work))
    assert found == expected(
        *[("gemm", f"16x384x256,dtype=fp8,scales={kind}", 1) for kind in ("tensor", "row", "block")]
    )
    assert "no kernel for block scales other than" in notes


def test_a_trace_that_cannot_serve_says_why(tmp_path):
    path = profile(tmp_path / "trace.json", lambda: torch.ones(2, 2) @ torch.ones(2, 2), record_shapes=False)
    assert "record_shapes=True" in tuner("shapes", "--shapes", path).stderr
    path.write_text('{"traceEvents": [{"name": "aten::mm", "args": {"Input Dims": [[2, 2]')
    assert "cut short" in tuner("shapes", "--shapes", path).stderr
    path.write_bytes(gzip.compress(path.read_bytes())[:-9])
    assert tuner("shapes", "--shapes", path).exit_code == 2


def matmul(problem, dtype="f16", weight="ba", more="", attributes="", kind="exec"):
    """A line as users' logs of oneDNN 3.8 and 3.9 on Intel GPUs have it."""
    rows = "".join(sorted(weight))
    tensors = f"src:{dtype}::blocked:{rows}::f0 wei:{dtype}::blocked:{weight}::f0 {more}dst:{dtype}::blocked:{rows}::f0"
    return f"onednn_verbose,v1,primitive,{kind},gpu,matmul,jit:gemm:any,undef,{tensors},{attributes},,{problem},0.01"


def test_a_onednn_log_gives_the_products_and_attentions_that_ran(tmp_path):
    attention = " ".join(f"{name}:bf16::blocked:abcd::f0" for name in ("query", "key", "val", "dst"))
    lines = [
        "Loading the model, step 1",
        "onednn_verbose,v1,info,oneDNN v3.9.1",
        matmul("8x32:32x16", kind="create:cache_miss"),
        matmul("8x32:32x16"),
        "[rank0]: " + matmul("8x32:32x16").replace(",", "; "),
        matmul("8x32:32x16", more="bia:f16::blocked:ab::f0_mask2 ", attributes="attr-post-ops:eltwise_gelu_tanh"),
        matmul("4x8x32:4x32x16", "bf16", "abc").replace("matmul", "\x1b[01;31m\x1b[Kmatmul\x1b[m\x1b[K"),
        matmul("4x8x32:1x32x16", "f32", "acb", attributes="attr-fpmath:tf32 attr-post-ops:binary_add:f32:7:abc"),
        matmul("8x32:32x16", "f64"),
        matmul("8x32:32x16")[:90],
        "dnnl_verbose,exec,cpu,matmul,gemm:jit,undef,src_f32::blocked:ba:f0 wei_f32::blocked:ab:f0 "
        "dst_f32::blocked:ab:f0,,,5x6:6x7:5x7,0.3",
        f"onednn_verbose,v1,primitive,exec,gpu:0,sdpa,ocl:micro:any,undef,{attention},,msk:causal:bottom_right,"
        "1x4x96x64:1x2x64x96:1x2x96x64,0.2",
    ]
    wanted = expected(
        ("gemm", "8x16x32,dtype=fp16", 2),
        ("gemm", "8x16x32,dtype=fp16,bias=1,act=gelu_tanh", 1),
        ("gemm", "8x16x32,b=4,layout=nn", 1),
        ("gemm", "32x16x32,dtype=tf32,residual=1", 1),
        ("gemm", "5x7x6,layout=tn,dtype=fp32", 1),
        ("attn", "1x4x96x64,hkv=2,causal=1", 1),
    )
    for encoding in ("utf-8", "utf-16"):
        (path := tmp_path / "log.txt").write_text("\r\n".join(lines), encoding)
        found, notes = read(path)
        assert found == wanted and "line 9: left out" in notes and "line 10: skipped an unfinished" in notes
    path.write_text(lines[1])
    assert "no matmul ran" in tuner("shapes", "--shapes", path).stderr


def test_a_onednn_log_has_block_scales_only_in_the_groups_that_the_gemm_takes(tmp_path):
    scales = "src0:3:f32:1x128+wei:3:f32:128x128", "wei:2:f32", "src0:3:e8m0:1x32+wei:3:e8m0:32x1"
    lines = (matmul("8x256:256x128", "f8_e4m3", attributes=f"attr-scales:{each}") for each in scales)
    (path := tmp_path / "log.txt").write_text("\n".join(lines).replace("dst:f8_e4m3", "dst:bf16"))
    found, notes = read(path)
    assert found == expected(*[("gemm", f"8x128x256,dtype=fp8,scales={kind}", 1) for kind in ("block", "row")])
    assert "line 3: left out, as there is no kernel for fp8 with scales in groups of 1x32 and 32x1" in notes


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('{"model_type": "llama", "hidden_size": 64}', "--model"),
        ('{"schema": "1.1.1-chakra.0.0.4", "nodes": [{"id": 2, "name": "aten::mm"}]}', "execution trace"),
        ("Time (%),Total Time (ns),Instances,Name\n50.0,1000,2,gemm\n", "Nsight Systems"),
        ("[2025-01-01 10:00:00][cublasLt][77][Trace][cublasLtMatmul] A=0X7F Adesc=[type=R_16F rows=8]", "cuBLAS"),
        ('{"1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32}}', "vLLM"),
        ("SQLite format 3\0\0\0", "SQLite"),
    ],
)
def test_another_known_format_is_named(tmp_path, content, name):
    (path := tmp_path / "input").write_text(content)
    for options in ([], ["--kernel", "gemm"]):
        result = tuner("shapes", "--shapes", path, *options)
        assert result.exit_code == 2 and name in result.stderr

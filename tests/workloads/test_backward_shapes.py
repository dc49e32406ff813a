"""Backward passes in the files that shapes are read from."""

import pytest
import torch
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.support import tuner, tuner_json
from tests.workloads.test_traces import expected, profile, read
from tuner.workloads import profiler_trace


def kernels(path, *options):
    return [each["kernel"] for each in tuner_json("shapes", "--shapes", path, *options)]


def test_intels_backward_rows_are_attn_bwd(tmp_path):
    (path := tmp_path / "report.csv").write_text(
        "Z,H,N_CTX,D_HEAD,CAUSAL,MODE,Triton-TFlops\n"
        "2,16,512,64,True,fwd,1.5\n4,48,1024,64,False,bwd,1.5\n4,48,1024,64,False,'BWD,1.5\n"
    )
    forward, backward = expected(("attn", "2x16x512x64,causal=1", 1), ("attn-bwd", "4x48x1024x64", 2))
    found, notes = read(path, "--kernel", "attn-bwd")
    assert found == [backward] and "line 2: left out the rows of attn," in notes
    found, notes = read(path, "--kernel", "attn")
    assert found == [forward] and "left out the rows of attn-bwd," in notes
    both = "--kernel", "attn", "--kernel", "attn-bwd"
    found, notes = read(path, *both)
    assert (found, kernels(path, *both)) == ([forward, backward], ["attn", "attn-bwd"]) and "left out" not in notes


def test_a_pass_column_picks_the_template_of_a_named_kernel(tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "kernel,pass,h,d,s,tokens,seqs,m,n,k\n"
        "attn,backward,2,16,32\nattn-varlen,bwd,2,16,,32,2\nattn-bwd,,2,16,64\ngemm,bwd,,,,,,8,8,8\n"
    )
    assert kernels(path) == ["attn-bwd", "attn-varlen-bwd", "attn-bwd"]
    assert "gemm has no template for its backward pass" in tuner("shapes", "--shapes", path).stderr


def test_a_real_training_trace_has_its_backward_gemms_and_attention(tmp_path):
    x, w, q = (torch.ones(sizes, requires_grad=True) for sizes in ((8, 32), (16, 32), (2, 4, 24, 16)))

    def work():
        linear(x, w).square().sum().backward()
        sdpa(q, q[:, :2], q[:, :2], is_causal=True, enable_gqa=True).sum().backward()
        sdpa(q, q, q, torch.zeros(24, 24)).sum().backward()

    found, notes = read(path := profile(tmp_path / "trace.json", work))
    assert found == expected(
        ("gemm", "8x16x32,dtype=fp32", 1),
        ("gemm", "16x32x8,layout=tn,dtype=fp32", 1),
        ("gemm", "8x32x16,layout=nn,dtype=fp32", 1),
        *((kernel, "2x4x24x16,hkv=2,causal=1,dtype=fp32", 1) for kernel in ("attn", "attn-bwd")),
        *((kernel, "2x4x24x16,dtype=fp32", 1) for kernel in ("attn", "attn-bwd")),
    )
    assert kernels(path)[3:] == ["attn", "attn-bwd"] * 2
    # The mask is in the call, in its backend's op, and in the backward pass.
    assert "and 2 more: this attention has a mask" in notes


@pytest.mark.parametrize("op", profiler_trace._BACKWARD_ATTENTIONS)
def test_each_backends_arguments_are_where_torch_declares_them(op):
    names = [each.name for each in getattr(torch.ops.aten, op).default._schema.arguments]
    mask = next((names.index(name) for name in ("attn_bias", "attn_mask") if name in names), None)
    assert names[1:4] == ["query", "key", "value"]
    assert profiler_trace._BACKWARD_ATTENTIONS[op] == (names.index("is_causal"), mask)


def test_a_backward_sdpa_in_a_onednn_log(tmp_path):
    tensors = " ".join(f"{name}:bf16::blocked:abcd::f0" for name in ("query", "key", "val", "dst"))
    (path := tmp_path / "log.txt").write_text(
        "".join(
            f"onednn_verbose,v1,primitive,exec,gpu:0,sdpa,ocl:micro:any,{direction},{tensors},,"
            "alg:softmax_accurate msk:causal_top_left,1x4x96x64:1x2x64x96:1x2x96x64,0.2\n"
            for direction in ("forward_training", "backward")
        )
    )
    assert read(path)[0] == expected(("attn", "1x4x96x64,hkv=2,causal=1", 1)) * 2
    assert kernels(path) == ["attn", "attn-bwd"]

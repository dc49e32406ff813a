"""The calls that serving engines make, with the arguments and layouts that their source passes.

vLLM 0.36.0: v1/attention/backends/flash_attn.py. SGLang 1.0.1: srt/layers/attention/flashattention_backend.py and
kernels/ops/attention/flash_attention_v3.py.
"""

import inspect

import pytest
import torch

from tests.kernels.support import assert_lse_matches, assert_matches, wide
from tests.kernels.test_mixed_batch import E4M3, has_fp8, offsets
from tests.support import store_winner, tuner
from tuner.workloads import shapes
from tuner.workloads.sources import Sources, gather
from tuner_kernels import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
    segment_attention,
    stats,
    use_table,
)
from tuner_kernels.attention import reference
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions
from tuner_kernels.attention.templates import indices
from tuner_kernels.backends import hardware_of

H, HKV, D, PAGE = 4, 2, 32, 16
K_LENGTHS = [40, 3, 30]


@pytest.fixture(params=[torch.bfloat16, E4M3], ids=["bf16", "fp8"])
def dtype(request, device):
    if request.param == E4M3 and not has_fp8(device):
        pytest.skip("needs fp8")
    return request.param


def step(q_lengths, dtype, device):
    """Queries that are a slice of the QKV projection, and vLLM's cache, which holds a token's K beside its V."""
    qkv = torch.randn(sum(q_lengths), (H + 2 * HKV) * D, device=device).to(dtype)
    k, v = torch.randn(12, HKV, PAGE, 2 * D, device=device).to(dtype).transpose(1, 2).split(D, dim=-1)
    cache = KVCache(k, v, torch.randperm(12, device=device).int().view(3, 4))
    packing = Packing(offsets(q_lengths, device), None, None, indices(K_LENGTHS, device))
    return qkv[:, : H * D].unflatten(1, (H, D)), cache, packing


@pytest.mark.parametrize("q_lengths", [[1, 1, 1], [1, 1, 30]])
def test_vllm_decoder(device, dtype, q_lengths):
    q, cache, packing = step(q_lengths, dtype, device)
    sinks = torch.randn(H, device=device).bfloat16()
    descales = [torch.tensor(each, device=device).expand(3, HKV) for each in (0.5, 1.5, 2.0)]
    output = torch.ones(len(q) + 2, H, D, dtype=torch.bfloat16, device=device)
    metadata = get_scheduler_metadata(
        batch_size=3, max_seqlen_q=max(q_lengths), max_seqlen_k=40, num_heads_q=H, num_heads_kv=HKV, headdim=D,
        cache_seqlens=packing.used_k, qkv_dtype=dtype, cu_seqlens_q=packing.cu_q, page_size=PAGE, causal=True,
        window_size=(-1, -1), num_splits=32,
    )  # fmt: skip
    # With CUDA graphs, both engines copy it into a buffer.
    buffer = torch.zeros(17, dtype=torch.int32, device=device)
    buffer[: metadata.shape[0]] = metadata

    result = flash_attn_varlen_func(
        q=q, k=cache.k, v=cache.v, out=output[:-2], cu_seqlens_q=packing.cu_q, max_seqlen_q=max(q_lengths),
        seqused_k=packing.used_k, max_seqlen_k=40, softmax_scale=0.2, causal=True, alibi_slopes=None,
        window_size=[19, 0], block_table=cache.pages, softcap=0, scheduler_metadata=buffer[: metadata.shape[0]],
        fa_version=3, q_descale=descales[0], k_descale=descales[1], v_descale=descales[2], dynamic_causal=None,
        num_splits=32, s_aux=sinks, mask_mod=None, aux_tensors=None,
    )  # fmt: skip

    # The descales are passed whatever the dtype, and mean nothing without fp8.
    scores = ScoreOptions(0.2, 19, 0, 0.0, 0, sinks, None, *(descales if dtype == E4M3 else ()))
    assert result.data_ptr() == output.data_ptr()
    assert_matches(output[:-2], reference.varlen(*wide(q, cache), packing, None, scores)[0])
    assert (output[-2:] == 1).all()


def test_vllm_encoder(device):
    q, k, v = torch.randn(3, 20, H, D, device=device).half()
    cu, slopes, out = offsets([8, 12], device), torch.rand(H, device=device), torch.empty_like(q)
    scale = torch.tensor(3.0, device=device).expand(2, H)
    _, lse = flash_attn_varlen_func(
        q=q, k=k, v=v, out=out, cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=12, max_seqlen_k=12, softmax_scale=0.2,
        causal=False, alibi_slopes=slopes, window_size=None, softcap=None, fa_version=2, q_descale=None,
        k_descale=scale, v_descale=scale, num_splits=0, s_aux=None, return_softmax_lse=True,
    )  # fmt: skip
    exact = reference.varlen(
        *wide(q, KVCache(k, v)), Packing(cu, None, cu, None), None, ScoreOptions(0.2, slopes=slopes)
    )
    assert_matches(out, exact[0])
    assert_lse_matches(lse, exact[1])


@pytest.mark.parametrize("q_lengths", [[1, 1, 1], [25, 3, 1]])
def test_sglang_decode_and_extend(device, dtype, q_lengths):
    q, cache, packing = step(q_lengths, dtype, device)
    descale = torch.tensor(1.5, device=device).expand(3, HKV) if dtype == E4M3 else None
    metadata = get_scheduler_metadata(
        batch_size=3, max_seqlen_q=1, max_seqlen_k=40, num_heads=H, num_heads_k=HKV, headdim=D,
        cache_seqlens=packing.used_k, qkv_dtype=dtype, cu_seqlens_q=packing.cu_q, page_size=PAGE, causal=True,
        has_softcap=False, num_splits=0,
    )  # fmt: skip

    out, lse, *_ = flash_attn_with_kvcache(
        q, cache.k, cache.v, None, None, None, None, None, packing.used_k, None, None, cache.pages[:, :3],
        packing.cu_q, offsets(K_LENGTHS, device), max(q_lengths), None, None, descale, descale, 0.2, True, (-1, -1),
        None, 30.0, True, metadata, 0, None, sm_margin=0, only_qv=False, return_softmax_lse=True, sinks=None,
        out=None, ver=3,
    )  # fmt: skip

    scores = ScoreOptions(0.2, -1, 0, 30.0, k_descale=descale, v_descale=descale)
    exact = reference.varlen(*wide(q, cache), packing, None, scores)
    assert_matches(out, exact[0])
    assert_lse_matches(lse, exact[1])


def test_sglang_passes_a_dense_batch_without_offsets(device):
    q, k, v = torch.randn(3, 2, 9, H, D, device=device).half()
    out = flash_attn_varlen_func(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=9, causal=True, ver=3)
    assert torch.equal(out, flash_attn_func(q, k, v, causal=True))


def test_a_servers_misses_can_be_searched_and_their_rows_then_serve(device, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_MISSES", str(misses := tmp_path / "misses.jsonl"))
    q, cache, packing = step([1, 1, 18], dtype, device)

    def serve():
        flash_attn_varlen_func(q, *cache[:2], packing.cu_q, None, 18, 40, None, packing.used_k, page_table=cache.pages)

    serve()
    entries = gather(Sources(files=[misses]))
    assert [entry.template.name for entry in entries] == ["attn-decode", "attn-varlen"]
    for entry in entries:
        template, hardware = entry.template, hardware_of(device)
        key = {name: value for name, value in entry.shape.items() if not template.keys[name].sample}
        row = {"rules": shapes.key_rules(template), "kernel": template.name, "device": hardware.name}
        store_winner(tmp_path / "t.db", key, template.default_for(entry.shape, hardware), **row)
    tuner("export", "--db", tmp_path / "t.db", "--out", tmp_path / "t.json", "--device", "none")
    use_table(tmp_path / "t.json")
    serve()
    assert stats() == {"exact": 2, "near": 0, "default": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [[1, 1, 1], [1, 1, 30]])
def test_a_graph_replays_a_batch_with_other_lengths(gpu, captured):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA graphs")
    (q, cache, packing), graph = step(captured, torch.bfloat16, gpu), torch.cuda.CUDAGraph()

    def serve():
        lengths = packing.cu_q, None, max(captured), 40, None, packing.used_k
        return flash_attn_varlen_func(q, *cache[:2], *lengths, page_table=cache.pages, causal=True)

    serve()
    with torch.cuda.graph(graph):
        out = serve()
    packing.cu_q.copy_(offsets([len(q) - 2, 0, 1], gpu))
    packing.used_k.copy_(indices([64, 0, 7], gpu))
    graph.replay()
    assert_matches(out, reference.varlen(*wide(q, cache), packing, None, ScoreOptions(D**-0.5, right=0))[0])


def test_a_positional_dropout_p_is_noticed(device):
    q = torch.ones(1, 4, 1, 16, device=device)
    with pytest.warns(UserWarning, match="softmax_scale is 0.*no dropout_p"):
        flash_attn_func(q, q, q, 0.0, causal=True)
    with pytest.raises(TypeError, match="no dropout_p"):
        flash_attn_func(q, q, q, 0.0, None, True)


def test_positional_options_are_in_flash_attention_3s_order():
    def positional(op):
        parameters = inspect.signature(op).parameters.values()
        return " ".join(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)

    tail = (
        "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
        "deterministic sm_margin return_attn_probs"
    )
    assert positional(flash_attn_func) == f"q k v {tail}"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
    assert positional(flash_attn_varlen_func) == f"q k v {lengths} {tail}"
    assert positional(flash_attn_with_kvcache) == (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
        "cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale causal "
        "window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin "
        "return_softmax_lse"
    )


def calls(device):
    """Each op with its queries, as a function of further options."""
    q, cache, packing = step([1, 1, 18], torch.float16, device)
    k, v = torch.randn(2, 20, HKV, D, device=device).half()
    paged = {"page_table": cache.pages, "cu_seqlens_q": packing.cu_q}
    return q, {
        "dense": lambda q, **options: flash_attn_func(q[None], k[None], v[None], **options),
        "varlen": lambda q, **options: flash_attn_varlen_func(q, k, v, packing.cu_q, packing.cu_q, **options),
        "paged": lambda q, **o: flash_attn_varlen_func(q, *cache[:2], seqused_k=packing.used_k, **paged, **o),
        "cache": lambda q, **options: flash_attn_with_kvcache(q[None], k[None], v[None], num_splits=2, **options),
        "packed": lambda q, **o: flash_attn_with_kvcache(q, *cache[:2], cache_seqlens=packing.used_k, **paged, **o),
    }


@pytest.mark.parametrize("name", ["dense", "varlen", "paged", "cache", "packed"])
def test_out_is_filled_and_returned_also_if_strided_or_compiled(device, name):
    q, ops = calls(device)
    op, sinks = ops[name], torch.randn(H, device=device)
    expected = op(q, sinks=sinks)
    torch.compiler.reset()
    strided = expected.new_empty(*expected.shape, 2)[..., 0]
    for run, out in ((op, strided), (torch.compile(op, fullgraph=True, backend="aot_eager"), expected * 0)):
        assert run(q, sinks=sinks, out=out) is out
        assert torch.equal(out, expected)
    with pytest.raises(ValueError, match="out is"):
        op(q, out=expected[..., 1:])
    with pytest.raises(TypeError, match=r"out is torch\.float32"):
        op(q, out=expected.float())


def test_max_seqlen_may_be_a_tensor_and_the_window_none(device):
    q, ops = calls(device)
    tags, cu = indices([0] * 20, device), offsets([2, 18], device)

    def run(q, longest):
        results = [ops[name](q, max_seqlen_q=longest, max_seqlen_k=longest) for name in ("varlen", "paged", "packed")]
        return [
            *results,
            segment_attention(q, q, q, tags, tags, cu, cu, longest, mask=1),
            ops["dense"](q, window_size=None),
        ]

    expected, longest = run(q, 18), torch.tensor(18, device=device)
    for function in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        for actual, wanted in zip(function(q, longest), expected, strict=True):
            assert_matches(actual, wanted.double())


def test_options_for_each_head_compile_with_dynamic_shapes(device, dtype):
    q, cache, packing = step([1, 1, 2], dtype, device)
    sinks, descale = torch.nn.Parameter(torch.randn(H, device=device)), torch.tensor(2.0, device=device).expand(3, HKV)

    def serve(q, descale):
        options = {"sinks": sinks, "alibi_slopes": sinks.abs(), "k_descale": descale, "page_table": cache.pages}
        return flash_attn_varlen_func(q, *cache[:2], packing.cu_q, seqused_k=packing.used_k, **options)

    with torch.no_grad():
        compiled = torch.compile(serve, fullgraph=True, dynamic=True, backend="aot_eager")
        assert torch.equal(compiled(q, descale), serve(q, descale))


def test_with_no_keys_the_log_sum_exp_is_the_sink(device):
    q, sinks = torch.randn(1, 3, H, D, device=device), torch.randn(H, device=device)
    out, lse = flash_attn_func(q, q[:, :0], q[:, :0], sinks=sinks, out=torch.ones_like(q), return_softmax_lse=True)
    assert not out.any()
    assert torch.equal(lse, sinks[:, None].expand(1, H, 3))
    cu = offsets([2], device)
    lse = flash_attn_varlen_func(q[0], q[0, :0], q[0, :0], cu, cu * 0, sinks=sinks, return_softmax_lse=True)[1]
    assert lse.T.tolist() == [sinks.tolist()] * 2 + [[-torch.inf] * H]


@pytest.mark.parametrize("causal", [False, True])
def test_causal_may_be_a_float_that_equals_a_bool(device, causal):
    q, ops = calls(device)
    assert torch.equal(ops["packed"](q, causal=float(causal)), ops["packed"](q, causal=causal))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (lambda x: {"sinks": x[:3]}, ValueError, "sinks is"),
        (lambda x: {"sinks": x[:1]}, ValueError, r"must be \[4\]"),
        (lambda x: {"sinks": x, "s_aux": x}, ValueError, "only one"),
        (lambda x: {"alibi_slopes": x.expand(2, H)}, ValueError, r"must be \[3, 4\]"),
        (lambda x: {"alibi_slopes": x.int()}, TypeError, "floats"),
        (lambda x: {"alibi_slopes": [1.0] * H}, TypeError, "must be a tensor"),
        (lambda x: {"causal": 0.125}, TypeError, "no dropout_p"),
        (lambda x: {"cp_world_size": 2}, NotImplementedError, "cp_world_size"),
        (lambda x: {"dynamic_causal": x}, NotImplementedError, "dynamic_causal"),
        (lambda x: {"mask_mod": print}, NotImplementedError, "mask_mod"),
    ],
)
@pytest.mark.parametrize("name", ["paged", "packed"])
def test_bad_or_unsupported_options_raise(device, name, options, error, words):
    q, ops = calls(device)
    with pytest.raises(error, match=words):
        ops[name](q, **options(torch.ones(H, device=device)))


@pytest.mark.parametrize(
    ("q", "cache", "new", "words"),
    [
        (torch.float32, E4M3, None, "with fp8 keys"),
        (torch.float16, torch.float8_e5m2, torch.float16, "must match"),
        (torch.float16, torch.float16, E4M3, "must match"),
    ],
)
def test_dtypes_that_an_fp8_cache_cannot_take(device, q, cache, new, words):
    x = torch.ones(1, 1, 1, D, device=device)
    appended = () if new is None else (x.to(new), x.to(new))
    with pytest.raises(TypeError, match=words):
        flash_attn_with_kvcache(x.to(q), x.to(cache), x.to(cache), *appended, cache_seqlens=0)

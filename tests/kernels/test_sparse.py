import random

import onnx
import onnxruntime
import pytest
import torch

from tests.kernels.support import assert_matches, random_config, seeds, wide
from tuner.benchmark.accuracy import nan_filled_allocations
from tuner.errors import BadInput
from tuner.workloads import shapes
from tuner_kernels import sparse_attention
from tuner_kernels.attention import reference
from tuner_kernels.attention import shapes as attention_shapes
from tuner_kernels.attention.inputs import KVCache, Layouts, Rotary
from tuner_kernels.attention.templates import attn_sparse, indices, normal

CAPACITY = 192


class Case:
    """Random inputs. A tame case keeps to what ONNX Runtime's CPU operator gets right."""

    def __init__(self, seed, device, tame):
        rng = self.rng = random.Random(seed)
        hkv, self.block, sq = rng.choice([1, 2]), rng.choice([16, 32, 64]), rng.choice([1, 1, 5, 70, 130])
        shape = {"b": 1 if tame else 2, "h": 2 * hkv, "hkv": hkv, "d": rng.choice([32, 48, 128]), "sq": sq}
        shape |= {"sk": sq + rng.choice([0, 17, 60]), "block": self.block}
        self.shape = shape = shape | {"dtype": "fp32" if tame else rng.choice(["bf16", "fp16"])}
        self.lengths = indices([shape["sk"], rng.randint(0, shape["sk"])][: shape["b"]], device)
        self.prompt = shape["sk"] == sq
        self.new = [normal(shape, device, "b", "sq", heads, "d") for heads in ("h", "hkv", "hkv")]
        self.caches = [normal(shape, device, "b", "hkv", CAPACITY, "d") for _ in range(2)]
        for b, length in enumerate([] if tame else self.lengths.tolist()):
            for cache in self.caches:
                cache[b, :, length:] = torch.nan
        blocks = CAPACITY // self.block
        listed = torch.rand(rng.choice([1, 2]), blocks, blocks) < 0.6
        listed = (listed | torch.eye(blocks, dtype=torch.bool)).tril() if tame or rng.random() < 0.5 else listed
        self.csr = [x.to(device) for x in attention_shapes.to_csr(listed)]
        angles = torch.randn(CAPACITY, rng.choice([8, shape["d"] // 2]), device=device)
        tables = (x.to(self.new[0].dtype) for x in (angles.cos(), angles.sin()))
        self.rotary = rng.choice([None, Rotary(*tables, rng.random() < 0.5)])
        self.scale = rng.choice([None, 0.05])
        flat = [x.flatten(2) for x in self.new]
        self.qkv = rng.choice([flat, [torch.cat(flat, 2), None, None]])

    def run(self):
        rotary = dict(zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), self.rotary or (), strict=False))
        with nan_filled_allocations():
            return sparse_attention(
                *self.qkv, *self.caches, *self.csr, self.lengths, total_sequence_length=self.shape["sk"],
                sparse_block_size=self.block, softmax_scale=self.scale, **rotary,
                config=random_config(self.rng, attn_sparse, self.shape, self.lengths.device),
            )  # fmt: skip


@pytest.mark.parametrize("seed", seeds(24))
def test_random_layouts_batches_and_configs(device, seed):
    case = Case(seed, device, tame=False)
    cache, layouts = KVCache(*(x.transpose(1, 2) for x in case.caches)), Layouts(*case.csr, case.block)
    scale = case.scale or case.shape["d"] ** -0.5
    exact, *exact_caches = reference.sparse(
        *wide(*case.new, cache, layouts, case.lengths, case.prompt, case.rotary, scale)
    )

    assert_matches(case.run(), exact.flatten(2))
    for actual, expected in zip(cache, exact_caches, strict=False):
        assert_matches(actual.nan_to_num(torch.inf), expected.nan_to_num(torch.inf))


def onnx_runtime(case):
    """The real operator's output and caches. It wants each cache bound as both an input and an output."""
    total = torch.tensor(case.shape["sk"], dtype=torch.int32)
    tensors = [*case.qkv, *case.caches, *case.csr, total, case.lengths, *(case.rotary or ())[:2]]
    arrays = {f"in{index}": x.cpu().numpy().copy() for index, x in enumerate(tensors) if x is not None}
    node = onnx.helper.make_node(
        "SparseAttention", [f"in{index}" if x is not None else "" for index, x in enumerate(tensors)],
        ["out", "k", "v"], domain="com.microsoft", num_heads=case.shape["h"], kv_num_heads=case.shape["hkv"],
        sparse_block_size=case.block, scale=case.scale or 0.0, do_rotary=int(bool(case.rotary)),
        rotary_interleaved=int(bool(case.rotary and case.rotary.interleaved)),
    )  # fmt: skip
    describe, kind_of = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
    inputs = [describe(name, kind_of(array.dtype), array.shape) for name, array in arrays.items()]
    graph = onnx.helper.make_graph(
        [node], "g", inputs, [describe(name, onnx.TensorProto.FLOAT, None) for name in node.output]
    )
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("out")
    binding.bind_ortvalue_output("k", values["in3"])
    binding.bind_ortvalue_output("v", values["in4"])
    session.run_with_iobinding(binding)
    return [torch.from_numpy(array).double() for array in binding.copy_outputs_to_cpu()]


@pytest.mark.parametrize("seed", seeds(12))
def test_agrees_with_onnx_runtime(device, seed):
    case = Case(seed, device, tame=True)
    theirs = onnx_runtime(case)
    for ours, expected in zip((case.run(), *case.caches), theirs, strict=True):
        assert_matches(ours.cpu(), expected)


def test_the_default_pattern_is_phi_3_smalls():
    shape = shapes.parse(attn_sparse, "h=32,hkv=8,s=8192,d=128")
    kept = attention_shapes.pattern_masks(shape).sum((1, 2))
    assert (len(kept), kept.min(), kept.max(), shape["density"]) == (8, 2670, 2768, 0.34)


@pytest.mark.parametrize("sk", [1, 100, 500, 1000, 3000])
def test_a_short_sequence_may_use_a_larger_layout(sk):
    for density in (0.02, 0.1, 0.34, 0.6, 0.9):
        shape = shapes.parse(attn_sparse, f"h=8,sq=1,sk={sk},d=64,density={density}")
        listed = attention_shapes.to_csr(attention_shapes.pattern_masks(shape))[1].shape[1]
        assert (shape["density"], attention_shapes.density(shape["blocks"], listed)) == (
            density,
            pytest.approx(density, abs=0.0501),
        )


@pytest.mark.parametrize("density", [0.1, 0.5, 1.0])
def test_a_density_gets_a_pattern(density):
    shape = shapes.parse(attn_sparse, f"h=8,s=8192,d=64,density={density}")
    assert attention_shapes.to_csr(attention_shapes.pattern_masks(shape))[1].shape[1] / (
        128 * 129 / 2
    ) == pytest.approx(density, abs=0.02)


@pytest.mark.parametrize(
    "text", ["s=8192,density=5", "s=256,block=32,density=0.3,local=8", "s=128,block=16,blocks=8,density=0.1"]
)
def test_a_density_that_the_sample_would_not_have_is_refused(text):
    with pytest.raises(BadInput, match="far from"):
        shapes.parse(attn_sparse, f"h=2,d=16,{text}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"total_sequence_length": 65}, "allow 4 to 64"),
        ({"sparse_block_size": 24}, "multiple of 16"),
        ({"query": torch.ones(1, 4, 40)}, r"heads \* 16"),
        ({"config": {"BLOCK_M": 32}}, "must divide the sparse block"),
        ({"key": None}, "both or neither"),
        ({"key": None, "value": None}, r"h \+ 2"),
        ({"block_row_indices": torch.ones(3, 5).int(), "block_col_indices": torch.ones(3, 1).int()}, "must divide"),
        ({"key_total_lengths": torch.ones(2).int()}, r"must be \[1\]"),
    ],
)
def test_bad_arguments_raise(change, words):
    arguments = {"query": torch.ones(1, 4, 32), "key": torch.ones(1, 4, 16), "value": torch.ones(1, 4, 16)}
    arguments |= dict.fromkeys(("key_cache", "value_cache"), torch.ones(1, 1, 100, 16))
    arguments |= {"block_row_indices": torch.ones(1, 5).int(), "block_col_indices": torch.ones(1, 1).int()}
    arguments |= {"key_total_lengths": torch.ones(1).int(), "total_sequence_length": 4, "sparse_block_size": 16}
    with pytest.raises(ValueError, match=words):
        sparse_attention(**arguments | change)

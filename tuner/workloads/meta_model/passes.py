"""Runs an accelerated model's prefill and decode steps, or training steps, on the meta device, and counts shapes."""

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

import tuner_kernels
from tuner.errors import BadInput, describe_error
from tuner.workloads import hf_model, shapes
from tuner.workloads.meta_model import build, layers, quantisation, recurrence, tensor_parallel
from tuner.workloads.meta_model.like_llama import MissingField
from tuner.workloads.meta_model.recorder import Call, Recorder
from tuner_kernels.attention.shapes import DTYPE_KEY
from tuner_kernels.common.dtypes import DTYPES
from tuner_kernels.common.operands import cdiv
from tuner_kernels.gemm.backward import backward_shapes
from tuner_kernels.runtime.row_index import MAX_FACTOR

_DEFAULT_CONTEXT = 4096
_TRAINING_TOKENS = 1024, 2048, 4096, 8192
_MAX_DECODE_BATCH = 256
_MAX_CACHED_TOKENS = 2**18  # per batch, so that the search's copies of the KV cache fit in device memory
# Latent attention multiplies its whole cache at each step. With more rows than this, a search could run out of memory.
_MAX_DECODE_ROWS = 2**14
# One row for the shortest cache serves every length up to the next one.
_SHORT_CACHES = 16, 256
# These token counts are also run as a batch of prompts. Two such rows serve up to 64 prompts of up to 1,024 tokens.
_BATCHED_PREFILLS, _PREFILL_BATCH = (256, 4096), 16
_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"
_ATTENTION_DROPOUTS = "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop"


def trace(
    config: dict[str, Any],
    tp: int = 1,
    tokens: Sequence[int] = hf_model.TOKENS,
    context: int | None = None,
    ep: int = 1,
    train: bool = False,
) -> tuple[list[hf_model.Counted], list[str]]:
    """Return one rank's shapes, each with its most calls in one pass, and notes. Raises BadInput."""
    nested = list(hf_model.with_nested(config))
    dtype = shapes.value_of("dtype", DTYPE_KEY["dtype"], hf_model.dtype_of(nested) or "bf16")
    scheme = quantisation.scheme_of(nested)
    notes: list[str] = []
    if len(nested) > 1:
        notes.append("only the language model is read")
    if train and scheme:
        notes.append(f"quantised layers have no backward pass, so the shapes are in {dtype}")
        scheme = {}
    quantised = quantisation.quantiser(scheme, dtype, notes)
    model, passes = _run_first_that_works(config, DTYPES[dtype], tokens, context, train, notes)
    counts: Counter[tuple[str, tuple[tuple[str, Any], ...]]] = Counter()
    for calls in passes:
        in_pass: Counter[tuple[str, tuple[tuple[str, Any], ...]]] = Counter()
        calls = [each for call in calls for each in quantised(call)]
        if tp * ep > 1:
            calls = list(tensor_parallel.shard(calls, model.config.get_text_config(), tp, ep))
        for call in _with_backward(calls) if train else calls:
            in_pass[call.kernel, tuple(call.shape.items())] += 1
        counts |= in_pass
    if not counts:
        raise BadInput(f"{type(model).__name__} has no layer that our kernels can run: give a transformer's config")
    if ep > 1 and not any("experts" in dict(shape) for _, shape in counts):
        raise BadInput("it has no experts that our kernels can run: drop --ep")
    if not any(kernel.startswith("attn") for kernel, _ in counts):
        fields = model.config.get_text_config().to_dict()
        dropout = next((name for name in _ATTENTION_DROPOUTS if train and fields.get(name)), None)
        cause = f": they have no attention dropout, so set {dropout} to 0" if dropout else ""
        notes.append(f"our attention kernels serve none of its layers, so it has only GEMM shapes{cause}")
    return [(kernel, dict(shape), count) for (kernel, shape), count in counts.items()], notes


def _with_backward(calls: list[Call]) -> Iterator[Call]:
    """Yield each call of a forward pass, and then those that its gradients need."""
    for call in calls:
        yield call
        if call.kernel == "gemm":
            yield from (
                call._replace(shape=each) for each in itertools.compress(backward_shapes(call.shape), call.grads)
            )
        elif call.kernel == "attn":
            yield call._replace(kernel="attn-bwd")


def _run_first_that_works(
    config: dict[str, Any],
    dtype: torch.dtype,
    tokens: Sequence[int],
    context: int | None,
    train: bool,
    notes: list[str],
) -> tuple[Any, list[list[Call]]]:
    """Return the model and each pass's calls. If transformers cannot run the config, a model like Llama stands in."""
    failure = ""
    try:
        for fields, is_own in build.candidates(config):
            try:
                model = build.build(fields, dtype)
                runner = _Runner(model, train)
                passes = list(runner.passes(tokens, context))
            except (BadInput, MemoryError):
                raise
            except Exception as error:
                failure = failure or " ".join(describe_error(error).split())[:300]
                continue
            if not is_own and (failure or "model_type" in config):
                reason = f"transformers cannot run it ({failure})" if failure else "transformers does not know it"
                notes.append(
                    f"model_type {config.get('model_type')} is read as if it were built like Llama, since {reason}: "
                    "check what `tuner shapes` shows"
                )
            notes += runner.notes
            if runner.skips_experts:
                which = "experts to torch in training" if train else "its kind of experts to torch"
                notes.append(f"`accelerate` leaves {which}, so they give no shapes")
            return model, passes
    except ValueError as error:
        if not (failure and isinstance(error, MissingField)):
            raise BadInput(str(error)) from error
    raise BadInput(f"transformers cannot run this model ({failure}): fix the config, or list its shapes for --shapes")


class _Runner:
    """Accelerates a model, and runs it as `generate` does, or as the forward pass of a training step."""

    def __init__(self, model: Any, train: bool) -> None:
        self._model, self._config, self._train = model.train(train), model.config.get_text_config(), train
        tuner_kernels.accelerate(model, force=True)
        if getattr(self._config, "attn_logit_softcapping", None):
            # `accelerate` leaves such attention to torch, so these shapes are for `register_with_transformers`.
            tuner_kernels.register_with_transformers()
            self._config._attn_implementation_internal = "tuner"
        self._recorder = Recorder(model)
        self.notes: list[str] = []
        recurrence.shorten(model, self._recorder.calls)
        self.skips_experts = layers.skip_other_experts(model, train)
        layers.skip_repeats(model, self._recorder.calls)
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), "")

    def passes(self, tokens: Sequence[int], context: int | None) -> Iterator[list[Call]]:
        """Yield the calls of each pass that the token counts stand for."""
        if "input_ids" not in self._arguments:
            yield from self._image_passes(tokens or _TRAINING_TOKENS)
            return
        # A model with no limit has None or -1 here.
        longest = max(getattr(self._config, "max_position_embeddings", None) or 0, 0)
        if self._train:
            for sizes in _training_batches(tokens, context, longest, self.notes):
                yield self._run(input_ids=torch.zeros(sizes, dtype=torch.long, device="meta"))[0]
            return
        decodes = self._decodes()
        for count in tokens:
            if count > 1 or not decodes:
                # Tokens beyond the maximum sequence length are split into several sequences.
                batch = cdiv(count, longest or count)
                yield self._text(batch, count // batch)[0]
                if decodes:
                    yield from self._static(batch, max(count // batch, context or _DEFAULT_CONTEXT), count // batch)
            if count in _BATCHED_PREFILLS and count // _PREFILL_BATCH <= (longest or count):
                yield self._text(_PREFILL_BATCH, count // _PREFILL_BATCH)[0]
            if decodes and count <= _MAX_DECODE_BATCH:
                capacity = context or min(longest or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT, _MAX_CACHED_TOKENS // count)
                for length in _cache_lengths(capacity):
                    cache = self._text(count, length - 1)[1] if length > 1 else None
                    for calls in (self._text(count, 1, cache)[0], *self._static(count, length, 1, 1)):
                        yield [call for call in calls if call.kernel != "gemm" or call.shape["m"] <= _MAX_DECODE_ROWS]

    def _static(self, batch: int, capacity: int, *lengths: int) -> Iterator[list[Call]]:
        """Yield the calls of the last of several passes with a static cache, if the model can use one."""
        if not self._cache_name:
            return
        try:
            cache = {self._cache_name: transformers.StaticCache(self._model.config, max_cache_len=capacity)}
            passes = [self._text(batch, length, cache)[0] for length in lengths]
        except MemoryError:
            raise
        except Exception:
            return
        yield passes[-1]

    def _decodes(self) -> bool:
        bidirectional = getattr(self._config, "use_bidirectional_attention", None) is True
        return self._model.can_generate() and getattr(self._config, "is_causal", True) and not bidirectional

    def _text(self, batch: int, length: int, cache: dict[str, Any] | None = None) -> tuple[list[Call], dict[str, Any]]:
        """Run one pass, and return its calls and the arguments that continue from its cache."""
        options = {"use_cache": True, "logits_to_keep": 1} if self._model.can_generate() else {}
        options = {name: value for name, value in options.items() if name in self._arguments}
        ids = torch.zeros(batch, length, dtype=torch.long, device="meta")
        calls, out = self._run(input_ids=ids, **options, **cache or {})
        kept = next((out[name] for name in _CACHE_NAMES if name in out), None)
        return calls, {self._cache_name: kept} if self._cache_name else {}

    def _image_passes(self, tokens: Sequence[int]) -> Iterator[list[Call]]:
        """Yield the calls for each number of images that a token count rounds up to."""
        if "pixel_values" not in self._arguments:
            raise ValueError(f"{type(self._model).__name__} takes neither text nor images")
        size = getattr(self._config, "image_size", 224)
        sizes = getattr(self._config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)

        def run(batch: int) -> list[Call]:
            return self._run(pixel_values=torch.empty(batch, *sizes, dtype=self._model.dtype, device="meta"))[0]

        per_image = max((call.shape.get("m", 1) for call in run(1)), default=1)
        yield from map(run, dict.fromkeys(cdiv(count, per_image) for count in tokens))

    def _run(self, **inputs: Any) -> tuple[list[Call], Any]:
        self._recorder.calls.clear()
        with torch.set_grad_enabled(self._train), self._recorder:
            out = self._model(**inputs, return_dict=True)
        return list(self._recorder.calls), out


def _training_batches(
    tokens: Sequence[int], context: int | None, longest: int, notes: list[str]
) -> list[tuple[int, int]]:
    """Return the batch size and sequence length of each training step. A `context` is the length in every step."""
    batches = []
    for count in tokens or _TRAINING_TOKENS:
        length = context or min(count, longest or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)
        batches.append((batch := max(count // length, 1), length))
        if tokens and count % length:
            notes.append(
                f"--tokens {count} is not a multiple of the sequence length, {length}, so it is read as "
                f"{batch * length}: change --tokens or --context"
            )
    return list(dict.fromkeys(batches))


def _cache_lengths(capacity: int) -> Iterator[int]:
    """Yield KV cache lengths from `capacity` down, whose rows serve a cache as it grows from 4 tokens."""
    yield (length := capacity)
    while length > _SHORT_CACHES[0]:
        yield (length := cdiv(length, MAX_FACTOR) if length > _SHORT_CACHES[1] else _SHORT_CACHES[0])

"""Collects a command's shapes from `--shape`, `--shapes` and `--model`, and counts the repeats."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tuner import templates
from tuner.errors import BadInput
from tuner.templates import TemplateSpec
from tuner.workloads import hf_model, miss_log, shape_file, shapes, vllm_batch_sizes, vllm_model
from tuner_db import WorkloadKind
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.template import Shape

log = logging.getLogger(__name__)

MAX_SHAPES = 10_000
_MAX_TOKEN_COUNTS = 1024
# Of all distinct shapes' text values. A short row can stand for a long list of sequence lengths.
_MAX_TEXT_LENGTH = 16 * 2**20

CountedShape = tuple[Template, Shape, int]
WorkloadName = tuple[WorkloadKind, str]


@dataclass(frozen=True)
class Sources:
    """Where a search's shapes come from. `texts` are the `--shape` values, and `files` are the `--shapes` files."""

    kernel: TemplateSpec | tuple[TemplateSpec, ...] | None = None
    # From Python, a shape may also be a dict of keys, or an entry that has been gathered before.
    texts: Sequence["str | Mapping[str, Any] | Entry"] = ()
    files: Sequence[Path] = ()
    model: str | None = None
    tp: int | None = None
    tokens: Sequence[int] | None = None
    context: int | None = None
    ep: int | None = None
    train: bool = False

    @property
    def kernels(self) -> list[TemplateSpec]:
        """The distinct `--kernel` values."""
        given = self.kernel if isinstance(self.kernel, tuple) else [self.kernel]
        return list(dict.fromkeys(filter(None, given)))

    @classmethod
    def of(
        cls,
        kernels: Sequence[str | Template],
        given: Sequence[Any],
        model: str | os.PathLike[str] | None = None,
        tp: int | None = None,
        tokens: Sequence[int] | None = None,
        context: int | None = None,
        ep: int | None = None,
        train: bool = False,
    ) -> Self:
        """Build the sources from the arguments of `api.search`, whose `shapes` may mix shapes and files."""
        texts, files = [], []
        for each in given:
            if isinstance(each, os.PathLike) or (isinstance(each, str) and _is_path(each)):
                files.append(Path(each))
            elif isinstance(each, str | Mapping | Entry):
                texts.append(each)
            else:
                raise BadInput(f"shapes holds {each!r}: give each as a text, a dict or a path")
        specs = tuple(map(templates.spec_of, kernels))
        return cls(specs, texts, files, None if model is None else os.fspath(model), tp, tokens, context, ep, train)


@dataclass
class Entry:
    """One distinct shape of one kernel, and how often the workload calls it."""

    kernel: TemplateSpec
    template: Template
    shape: Shape
    count: int = 0
    # The part of the count that each program, model or file has. A shape that was given on its own has none.
    workloads: Counter[WorkloadName] = field(default_factory=Counter)


def gather(sources: Sources) -> list[Entry]:
    """Returns the distinct shapes in the order first seen, and logs what was skipped. Raises BadInput if none."""
    _check_options(sources)
    chosen: dict[str, Template] = {}
    specs = {each.template.name: each.kernel for each in sources.texts if isinstance(each, Entry)}
    for spec in sources.kernels:
        template = templates.load(spec)
        if chosen.setdefault(template.name, template) is not template:
            raise BadInput(f"two of the given templates are named {template.name}: give one, or rename the other")
        specs[template.name] = spec
    entries: dict[tuple[object, ...], Entry] = {}
    notes: list[str] = []
    text_length = 0
    for origin, template, shape, count, workloads in _read_all(sources, chosen, notes):
        key = template.name, *shape.values()
        if key not in entries:
            if len(entries) == MAX_SHAPES:
                raise BadInput(f"{origin} passes the limit of {MAX_SHAPES:,} distinct shapes: keep the commonest")
            text_length += sum(len(value) for value in shape.values() if isinstance(value, str))
            if text_length > _MAX_TEXT_LENGTH:
                raise BadInput(f"{origin} passes the limit of 16 MiB of lengths and other text: give fewer shapes")
            entries[key] = Entry(specs.get(template.name, template.name), template, shape)
        entries[key].count += count
        entries[key].workloads.update(workloads)
    if not entries:
        raise BadInput("; ".join(notes) + ": there is nothing to tune, so give other shapes or another --kernel")
    # Notes are logged last, so that a failure prints only its error.
    for note in notes:
        log.warning("%s", note)
    return list(entries.values())


def _is_path(text: str) -> bool:
    """Return whether a text names a file and not a shape. Sizes such as 64x64x64 hold no dot or slash."""
    return "=" not in text and ("." in text or os.sep in text or os.path.isfile(text))


def _check_options(sources: Sources) -> None:
    if not (sources.texts or sources.files or sources.model):
        raise BadInput("no shapes are given: add --shape, --shapes FILE or --model")
    if not (sources.kernels or all(isinstance(each, Entry) for each in sources.texts)):
        raise BadInput("--shape does not say which kernel it is for: add --kernel")
    for name in ("tp", "ep", "tokens", "context", "train"):
        for_vllm = (
            name == "tokens" and sources.texts and vllm_batch_sizes.KERNEL in map(str.lower, map(str, sources.kernels))
        )
        if getattr(sources, name) and not (sources.model or for_vllm):
            raise BadInput(f"--{name} is for a model's shapes: add --model, or drop it")
    if sources.train and vllm_batch_sizes.KERNEL in map(str.lower, map(str, sources.kernels)):
        raise BadInput(f"{vllm_batch_sizes.KERNEL} has no backward pass: drop --train")
    if len(sources.tokens or ()) > _MAX_TOKEN_COUNTS:
        raise BadInput(f"--tokens is over the limit of {_MAX_TOKEN_COUNTS:,} counts: list fewer")


def _keep_frequent(rows: Iterator[CountedShape], path: Path, notes: list[str]) -> Iterator[CountedShape]:
    """Keeps the MAX_SHAPES most frequent shapes of a miss log."""
    counts: Counter[tuple[Template, tuple[Any, ...]]] = Counter()
    for template, shape, count in rows:
        counts[template, tuple(shape.items())] += count
    if len(counts) > MAX_SHAPES:
        notes.append(f"{path}: kept the {MAX_SHAPES:,} commonest of its {len(counts):,} shapes")
    kept = sorted(counts.items(), key=lambda each: -each[1])[:MAX_SHAPES]
    return ((template, dict(items), count) for (template, items), count in kept)


def _at_batch_sizes(
    template: Template, given: str | Mapping[str, Any], tokens: Sequence[int] | None
) -> list[str | Mapping[str, Any]]:
    """Returns a shape as it is or, for a layer of vLLM's that has no `tokens`, at each batch size."""
    if template.name != vllm_batch_sizes.KERNEL or not templates.is_built_in(template):
        return [given]
    names = [name for name, _ in shapes.pairs(template, given)] if isinstance(given, str) else map(str, given)
    if "tokens" not in map(str.lower, names):
        counts = tokens or vllm_batch_sizes.BATCH_SIZES
        return [f"{given},tokens={n}" if isinstance(given, str) else {**given, "tokens": n} for n in counts]
    if tokens:
        raise BadInput("both --shape and --tokens give the tokens: keep one")
    return [given]


def _model_options(sources: Sources) -> list[str]:
    """Returns the options that chose a model's shapes, as the command line spells them."""
    tokens = ",".join(map(str, sources.tokens or ()))
    given = {"tp": sources.tp, "ep": sources.ep, "tokens": tokens, "context": sources.context}
    return [f"--{name} {value}" for name, value in given.items() if value] + ["--train"] * bool(sources.train)


def _read_all(
    sources: Sources, chosen: Mapping[str, Template], notes: list[str]
) -> Iterator[tuple[str, Template, Shape, int, Mapping[WorkloadName, int]]]:
    """Yields every shape of every source: its source for messages, template, shape, count, and count by workload."""
    only = [f"--kernel {name}" for name in chosen]
    for given in sources.texts:
        if isinstance(given, Entry):
            yield "--shape", given.template, given.shape, given.count, given.workloads
            continue
        for template in chosen.values():
            for each in _at_batch_sizes(template, given, sources.tokens):
                shape = shapes.parse(template, each) if isinstance(each, str) else shapes.complete(template, each)
                yield "--shape", template, shape, 1, {}
    for path in sources.files:
        with shape_file.opened(path) as file:
            empty, wanted_here = True, [*chosen.values()]
            rows = (row for each in chosen.values() or [None] for row in shape_file.read(file, each, wanted_here))
            workload: WorkloadName = "file", " ".join([str(path), *only])
            for template, shape, count in _keep_frequent(rows, path, notes) if miss_log.matches(file) else rows:
                empty = False
                yield str(path), template, shape, count, {workload: count}
        notes += file.notes + [f"{path} holds no shapes"] * empty
    if sources.model:
        config = hf_model.load_config(sources.model)
        built_in = {name: template for name, template in chosen.items() if templates.is_built_in(template)}
        try:
            if vllm := built_in.get(vllm_batch_sizes.KERNEL):
                layer = vllm_model.layer(config, sources.tp or 1, sources.ep or 1)
                for tokens in sources.tokens or vllm_batch_sizes.BATCH_SIZES:
                    yield sources.model, vllm, shapes.complete(vllm, layer | {"tokens": tokens}), 1, {}
                if len(chosen) == 1:
                    return
            counts = sources.tokens or (() if sources.train else hf_model.TOKENS)
            tp, ep = sources.tp or 1, sources.ep or 1
            calls, caveats = hf_model.read(config, tp, counts, sources.context, ep, sources.train)
            wanted = [call for call in calls if not chosen or call[0] in built_in]
            workload = "model", " ".join([sources.model, *_model_options(sources), *only])
            for kernel, given, count in wanted:
                shape = shapes.complete(TEMPLATES[kernel], given)
                yield sources.model, TEMPLATES[kernel], shape, count, {workload: count}
        except BadInput as error:
            raise BadInput(f"{sources.model}: {error}") from error
        notes += [f"{sources.model}: {caveat}" for caveat in caveats]
        if not (wanted or vllm):
            notes.append(f"{sources.model} has shapes only for {', '.join(sorted({call[0] for call in calls}))}")

"""The sequence lengths behind an `attn-varlen` shape."""

import itertools
import json
import re
import statistics
from pathlib import Path

from tuner_kernels.template import Shape

_MOST_FILE_BYTES = 2**24


def derive(given: Shape) -> Shape:
    """Fills in tokens, seqs, max and lengths from real lengths, or from the first two and either `max` or `cv`."""
    if "lengths" in given:
        lengths = _read(given["lengths"])
    elif {"tokens", "seqs"} <= given.keys():
        tokens, seqs = given["tokens"], given["seqs"]
        spread = "cv" in given and "max" not in given
        lengths = _spread(tokens, seqs, given["cv"]) if spread else _capped(tokens, seqs, given.get("max"))
    else:
        raise ValueError("give tokens and seqs, with max or cv if lengths vary; or give lengths=FILE")
    found: Shape = {"tokens": sum(lengths), "seqs": len(lengths), "max": max(lengths)}
    for name, value in found.items():
        if given.get(name, value) != value:
            raise ValueError(f"{name}={given[name]} disagrees with the lengths, which give {value}: drop it")
    return given | found | {"lengths": "/".join(map(str, lengths))}


def of(shape: Shape) -> list[int]:
    return [int(length) for length in shape["lengths"].split("/")]


def _read(text: str) -> list[int]:
    """`150/0/150`, or a file: a JSON list, or numbers one to a line or all on one, under an optional heading."""
    if not re.fullmatch(r"\d+(/\d+)*", text):
        return _read_file(Path(text).expanduser())
    return [int(length) for length in text.split("/")]


def _read_file(path: Path) -> list[int]:
    if not path.is_file() or path.stat().st_size > _MOST_FILE_BYTES:
        raise ValueError(f"lengths={path} is not a file of up to 16 MiB: name one, or list lengths as 150/40/7")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    lines = [(number, re.findall(r"[^\s,;\[\]\"]+", line)) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, words) for number, words in lines if words]
    # Only one line, and not a spreadsheet's word for a missing value, which would drop a sequence unseen.
    if lines and re.fullmatch(r"(?!(nan|inf|infinity|null|none|na)$)[^\W\d][\w ()-]*", " ".join(lines[0][1]), re.I):
        lines.pop(0)
    several = len(lines) > 1 and not text.lstrip().startswith("[")
    lengths = []
    for number, words in lines:
        if (several and len(words) > 1) or not all(re.fullmatch(r"\d+(\.0{1,2})?", word) for word in words):
            raise ValueError(
                f"{path}, line {number}: write one whole number a line, with no separators, or a JSON list"
            )
        lengths += [int(word.partition(".")[0]) for word in words]
    if not any(lengths):
        raise ValueError(f"{path} holds no tokens: list at least one length above 0")
    return lengths


def _capped(tokens: int, seqs: int, longest: int | None) -> list[int]:
    """One sequence of the longest length, and the rest even."""
    longest = longest or -(-tokens // seqs)
    if not longest <= tokens <= longest * seqs:
        raise ValueError(f"{seqs} sequences of at most max={longest} cannot make tokens={tokens}: change one of them")
    return [longest, *_shared(tokens - longest, [1.0] * (seqs - 1))]


def _spread(tokens: int, seqs: int, cv: float) -> list[int]:
    """Log-normal quantiles, stretched until their deviation over their mean is `cv`, as far as `seqs` allows."""
    quantiles = [statistics.NormalDist().inv_cdf((index + 0.5) / seqs) for index in range(seqs)]
    low, high = 0.0, 40.0
    for _ in range(30):
        stretch = (low + high) / 2
        weights = [2 ** (stretch * quantile) for quantile in quantiles]
        mean = statistics.fmean(weights)
        narrow = statistics.fmean((weight / mean - 1) ** 2 for weight in weights) < cv**2
        low, high = (stretch, high) if narrow else (low, stretch)
    # Long and short alternate, as in a real batch.
    return _shared(tokens, [weights[index] for index in sorted(range(seqs), key=lambda index: index * 0.618 % 1)])


def _shared(tokens: int, weights: list[float]) -> list[int]:
    total, so_far, ends = sum(weights), 0.0, [0]
    for weight in weights:
        so_far += weight
        ends.append(round(tokens * so_far / total))
    return [end - start for start, end in itertools.pairwise(ends)]

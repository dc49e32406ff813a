"""Attention in float64 for torch to differentiate. It shares no code with the kernels or their templates' reference."""

from unittest import mock

import torch

from tests.kernels.support import LIMITS
from tuner_kernels.runtime import plans


def attend(q, k, v, options, tags=None, sinks=None, slopes=None):
    """One sequence's output [sq, h, dv] and log-sum-exp [h, sq]."""
    (sq, h, _), (sk, hkv, _) = q.shape, k.shape
    k, v = (x.repeat_interleave(h // hkv, 1) for x in (k, v))
    i, j = torch.arange(sq, device=q.device)[:, None], torch.arange(sk, device=q.device)[None, :]
    p, s = i + sk - sq, torch.einsum("ihd,jhd->hij", q, k) * options.scale
    if options.softcap:
        s = options.softcap * torch.tanh(s / options.softcap)
    if slopes is not None:
        s = s - slopes[:, None, None] * (p - j).abs()
    seen = ((j <= p + options.right) | (options.right < 0)) & ((j >= p - options.left) | (options.left < 0))
    if options.chunk:
        seen &= j // options.chunk == p // options.chunk
    if tags:
        q_tags, k_tags, upper = tags
        seen = (i == j) | ((j > i if upper else j < i) & ((k_tags == 0) | (k_tags == q_tags[:, None])))
    # A row with no key and no sink gets a last logit of 0, so that nothing in the graph is NaN.
    empty = ~seen.any(1) & (sinks is None)
    last = torch.where(empty, 0.0, -torch.inf).to(s) if sinks is None else sinks[:, None]
    s = torch.cat([s.masked_fill(~seen, -torch.inf), last.expand(h, sq)[..., None]], -1)
    return torch.einsum("hij,jhd->ihd", s.softmax(-1)[..., :-1], v), s.logsumexp(-1).masked_fill(empty, -torch.inf)


def attend_batch(q, k, v, options, sinks=None, slopes=None):
    """The output [b, sq, h, dv] and the log-sum-exp [b, h, sq]."""
    each = [attend(q[b], k[b], v[b], options, None, sinks, slopes_of(slopes, b)) for b in range(len(q))]
    return tuple(map(torch.stack, zip(*each, strict=True)))


def attend_packed(q, k, v, sequences, options, tags=None, sinks=None, slopes=None):
    """The output [tokens, h, dv] and the log-sum-exp [h, tokens], zero where unused. A sequence is two slices."""
    out, lse = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_zeros(q.shape[1], len(q))
    for b, (rows, keys) in enumerate(sequences):
        own_tags = tags and (tags[0][rows], tags[1][keys], tags[2])
        out[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], options, own_tags, sinks, slopes_of(slopes, b))
    return out, lse


def slopes_of(slopes, b):
    return slopes[b] if slopes is not None and slopes.dim() == 2 else slopes


def assert_gradients_match(actual, exact, dtype):
    """A gradient passes through two more roundings than an output does. One that should be zero has their noise."""
    for name, x, wanted in zip(("q", "k", "v", "sinks"), actual, exact, strict=False):
        assert x.shape == wanted.shape, name
        if x.numel():
            assert (x.double() - wanted).abs().max() <= 2 * LIMITS[dtype] * max(wanted.abs().max(), 1), name


def forced_config(config):
    """Run every op with this config. `config=` reaches only the forward kernel, and a plan has its config built in."""
    plans.cache.clear()
    return mock.patch("tuner_kernels.runtime.dispatch.config_for", lambda *_: config)

"""Warp-specialised flash attention for Hopper, in Gluon. It serves both dense batches and packed sequences.

A program has a producer and two or three consumers. The producer, one warp, loads tiles by TMA. Each consumer, a warp
group, owns 64 rows of a query tile. They take turns to issue MMAs, so that one's softmax runs beside another's MMAs:
FlashAttention-3's ping-pong schedule.

Names that the functions share:

- A `ring` is (buffers, full, empty): a ring buffer in shared memory, with two mbarriers for each slot. `step` counts
  the tiles that have gone through a ring, which gives the next one's slot and its barriers' phase.
- `rings` are those of Q, K and V. Each consumer has its own slots of Q's, and stores its output through them.
- `turns` has an mbarrier for each consumer, on which the one before it arrives once it has issued its MMAs.
- `work` is (tiles, problem, window), and `problem` is (packing, sizes). `packing` is (CuQ, UsedQ, CuK, UsedK), which
  are all None for a dense batch. `sizes` is (seqs, heads, group, sq, sk, keys_in_l2).
- A `sequence` is (batch index, first row, length), of the queries or of the keys.
- `window` is (left, right, chunk), and `scaling` is (scale, softcap), as in core.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.tools.ragged_tma import to_ragged_indices

from tuner_kernels.attention.kernels.core import LOWEST_SCORE, softmax_finalize, visible_range
from tuner_kernels.attention.kernels.prefill import find_sequence, first_tile, sequence_extent
from tuner_kernels.common.math import LOG2_E, grouped_order, tanh

# Triton 3.6 has only the longer names, which 3.9 deprecates.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

CONSUMER_ROWS = gl.constexpr(64)


# Which tiles a program computes. Every partition works this out for itself.


@gluon.jit
def _nth_tile(i):
    """Return the number of this program's i-th query tile. Rounds alternate direction, to even out causal tiles."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return i * programs + gl.where((i & 1) == 0, program, programs - 1 - program)


@gluon.jit
def _tile_count(tiles):
    """Return how many of the launch's query tiles are this program's."""
    rounds = tiles // gl.num_programs(0)
    return rounds + (_nth_tile(rounds) < tiles).to(gl.int32)


@gluon.jit
def _head_and_row(index, heads, group, tiles, sk, keys_in_l2, BLOCK_M: gl.constexpr):
    """Map an index to a head and a tile's first row. Heads go in groups that fit the L2 cache, longest tiles first."""
    kv_heads = gl.minimum(gl.maximum(keys_in_l2 // gl.maximum(sk, 1), 1), heads // group)
    h, tile = grouped_order(index, heads, tiles, kv_heads * group)
    return h, (tiles - 1 - tile) * BLOCK_M


@gluon.jit
def _locate(tile, problem, BLOCK_M: gl.constexpr):
    """Return a query tile's head, its first row, and the sequences of its queries and keys.

    Packed sequences leave some tile numbers unused, as in prefill.py. Those get a row at or past the sequence's end.
    """
    packing, sizes = problem
    CuQ, UsedQ, CuK, UsedK = packing
    seqs, heads, group, sq, sk, keys_in_l2 = sizes
    if CuQ is None:
        bh, row = _head_and_row(tile, seqs * heads, group, gl.cdiv(sq, BLOCK_M), sk, keys_in_l2, BLOCK_M)
        b, h, q_start, k_start = bh // heads, bh % heads, 0, 0
    else:
        b = find_sequence(CuQ, seqs, tile // heads, BLOCK_M)
        q_start, sq = sequence_extent(CuQ, UsedQ, b)
        k_start, sk = sequence_extent(CuK, UsedK, b)
        index, tiles = tile - first_tile(CuQ, b, BLOCK_M) * heads, gl.cdiv(sq, BLOCK_M)
        used = (index >= 0) & (index < tiles * heads)
        h, row = _head_and_row(gl.where(used, index, 0), heads, group, gl.maximum(tiles, 1), sk, keys_in_l2, BLOCK_M)
        row = gl.where(used, row, sq)
    return h, row, (b, q_start, sq), (b, k_start, sk)


@gluon.jit
def _key_tiles(row, sq, sk, window, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    """Return the last key tile that a query tile sees, and how many it sees. With none, it gets one, all masked."""
    left, right, chunk = window
    first, _ = visible_range(row + sk - sq, sk, left, right, chunk)
    _, end = visible_range(gl.minimum(row + BLOCK_M, sq) - 1 + sk - sq, sk, left, right, chunk)
    count = gl.maximum(gl.cdiv(end, BLOCK_N) - first // BLOCK_N, 1)
    return first // BLOCK_N + count - 1, count


@gluon.jit
def _coordinates(X, sequence, h, row):
    """Return a tile's coordinates in a descriptor. Past the sequence's end, TMA reads zeros and writes nothing."""
    b, start, length = sequence
    if len(X.block_shape) == 4:
        at = (b, h, row, 0)
    else:
        outer, end, inner = to_ragged_indices(start, length, row)
        at = (outer, end, h, inner, 0)
    return at


# Ring buffers.


@gluon.jit
def _new_barriers(N: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [N, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(N):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _new_ring(X, SLOTS: gl.constexpr, READERS: gl.constexpr):
    """Allocate a ring for a descriptor's tiles. A slot is empty again once READERS consumers have released it."""
    buffers = gl.allocate_shared_memory(X.dtype, [SLOTS] + X.block_shape, X.layout)  # noqa: RUF005
    return buffers, _new_barriers(SLOTS, 1), _new_barriers(SLOTS, READERS)


@gluon.jit
def _buffer(ring, step):
    buffers, _, _ = ring
    return buffers.index(step % buffers.shape[0])


@gluon.jit
def _as_matrix(buffer):
    """Drop a buffer's leading axes, which a descriptor's block has with one element each."""
    return buffer.reshape([buffer.shape[len(buffer.shape) - 2], buffer.shape[len(buffer.shape) - 1]])


@gluon.jit
def _load(ring, step, X, sequence, h, row):
    """Wait until a slot is empty, and start to load a tile into it."""
    buffers, full, empty = ring
    slot = step % buffers.shape[0]
    # A new barrier counts as having completed a phase of parity 1, so the first round does not wait.
    mbarrier.wait(empty.index(slot), (step // buffers.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(slot), X.block_type.nbytes)
    tma_load(X, _coordinates(X, sequence, h, row), full.index(slot), _buffer(ring, step))


@gluon.jit
def _acquire(ring, step):
    """Wait until a tile has been loaded, and return it."""
    buffers, full, _ = ring
    mbarrier.wait(full.index(step % buffers.shape[0]), step // buffers.shape[0] & 1)
    return _as_matrix(_buffer(ring, step))


@gluon.jit
def _release(ring, step):
    """Tell the producer that this consumer has finished with a tile."""
    buffers, _, empty = ring
    mbarrier.arrive(empty.index(step % buffers.shape[0]))


# The partitions.


@gluon.jit
def _producer(Q, K, V, rings, work, BLOCK_N: gl.constexpr, CONSUMERS: gl.constexpr):
    """Load each query tile, and its keys and values from the last tile to the first. K runs one tile ahead of V."""
    q_ring, k_ring, v_ring = rings
    tiles, problem, window = work
    _, sizes = problem
    _, _, group, _, _, _ = sizes
    BLOCK_M: gl.constexpr = CONSUMERS * CONSUMER_ROWS
    step, done = 0, 0  # the key tiles and the query tiles so far
    for i in range(_tile_count(tiles)):
        h, row, queries, keys = _locate(_nth_tile(i), problem, BLOCK_M)
        sq, sk = queries[2], keys[2]
        if row < sq:
            last, count = _key_tiles(row, sq, sk, window, BLOCK_M, BLOCK_N)
            kv_head = h // group
            _load(k_ring, step, K, keys, kv_head, last * BLOCK_N)
            for index in gl.static_range(CONSUMERS):
                _load(q_ring, done * CONSUMERS + index, Q, queries, h, row + index * CONSUMER_ROWS)
            for j in range(1, count):
                _load(k_ring, step + j, K, keys, kv_head, (last - j) * BLOCK_N)
                _load(v_ring, step + j - 1, V, keys, kv_head, (last - j + 1) * BLOCK_N)
            _load(v_ring, step + count - 1, V, keys, kv_head, (last - count + 1) * BLOCK_N)
            step += count
            done += 1


@gluon.constexpr_function
def _mma_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _start_qk(q, k):
    """Issue Q @ K^T without waiting for it."""
    BLOCK_N: gl.constexpr = k.shape[0]
    zeros = gl.zeros([CONSUMER_ROWS, BLOCK_N], gl.float32, _mma_layout(BLOCK_N))
    return warpgroup_mma(q, k.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _cap(s, scaling):
    """Apply any softcap. Return the scores, and the positive factor that scales them to base 2."""
    scale, softcap = scaling
    if softcap is not None:
        s = tanh(s * (scale / softcap))
        scale = softcap
    return s, scale * LOG2_E


@gluon.jit
def _apply_mask(s, n, mask):
    """Set the scores of the key tile at n to -inf outside each row's range of keys. `mask` is (first, end)."""
    first, end = mask
    j = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    # Only bits 1 and 2 of a column depend on the thread. The rest is a constant, and then takes no register.
    by_thread = j & 6
    constant = j ^ by_thread
    visible = constant < (end - n)[:, None] - by_thread
    # With no left edge, `first` is the scalar 0.
    if len(first.shape):
        visible &= constant >= (first - n)[:, None] - by_thread
    return gl.where(visible, s, float("-inf"))


@gluon.jit
def _as_operand(p, acc, dtype: gl.constexpr):
    """Convert probabilities to the left operand of the MMA into `acc`. They stay in registers."""
    return gl.convert_layout(p.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _like_rows(x, acc):
    """Give a vector with a value for each row the layout of `acc`'s rows. No data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, acc.type.layout))


@gluon.jit
def _consumer(outputs, rings, turns, work, scaling, BLOCK_N: gl.constexpr, BLOCK_D: gl.constexpr, INDEX: gl.constexpr):
    """Compute and store the INDEX-th 64 rows of each query tile."""
    Out, Lse = outputs
    q_ring, k_ring, v_ring = rings
    tiles, problem, window = work
    left, right, chunk = window
    CONSUMERS: gl.constexpr = turns.shape[0]
    PREFETCHES_Q: gl.constexpr = q_ring[0].shape[0] > CONSUMERS
    BLOCK_M: gl.constexpr = CONSUMERS * CONSUMER_ROWS
    ROWS: gl.constexpr = gl.SliceLayout(1, _mma_layout(BLOCK_N))
    step, done = 0, 0  # the key tiles and the query tiles so far
    for i in range(_tile_count(tiles)):
        h, row, queries, keys = _locate(_nth_tile(i), problem, BLOCK_M)
        sq, sk = queries[2], keys[2]
        if row < sq:
            last, count = _key_tiles(row, sq, sk, window, BLOCK_M, BLOCK_N)
            row += INDEX * CONSUMER_ROWS
            position = row + sk - sq
            mask = visible_range(position + gl.arange(0, CONSUMER_ROWS, ROWS), sk, left, right, chunk)
            # Every row sees all keys from inner_lo to inner_hi.
            inner_hi = visible_range(position, sk, left, right, chunk)[1]
            inner_lo = visible_range(position + CONSUMER_ROWS - 1, sk, left, right, chunk)[0]

            # Prologue: the scores of the last key tile, which is always masked.
            q_step = done * CONSUMERS + INDEX
            q = _acquire(q_ring, q_step)
            s = warpgroup_mma_wait(0, [_start_qk(q, _acquire(k_ring, step))])
            _release(k_ring, step)
            if PREFETCHES_Q:
                # By now the previous tile's output has had time to leave its slot.
                if done > 0:
                    tma.store_wait(0)
                    _release(q_ring, q_step - CONSUMERS)
            s, qk_scale = _cap(s, scaling)
            s = _apply_mask(s, last * BLOCK_N, mask)
            m_i = gl.maximum(gl.max(s, 1) * qk_scale, LOWEST_SCORE)
            e = gl.exp2(s * qk_scale - m_i[:, None])
            l_i = gl.sum(e, 1)
            acc = gl.zeros([CONSUMER_ROWS, BLOCK_D], gl.float32, _mma_layout(BLOCK_D))
            p = _as_operand(e, acc, q.dtype)

            # Main loop: this key tile's softmax overlaps the previous one's P @ V.
            for j in range(1, count):
                k = _acquire(k_ring, step + j)
                # `turn` counts this loop's iterations over all query tiles. Consumer 0 does not wait for its first.
                turn = step + j - done - 1
                mbarrier.wait(turns.index(INDEX), (turn + (INDEX == 0)) & 1)
                pending_s = _start_qk(q, k)
                pending_acc = warpgroup_mma(p, _acquire(v_ring, step + j - 1), acc, is_async=True)
                mbarrier.arrive(turns.index((INDEX + 1) % CONSUMERS))
                s = warpgroup_mma_wait(1, [pending_s])
                _release(k_ring, step + j)
                s = _cap(s, scaling)[0]
                n = (last - j) * BLOCK_N
                if (n < inner_lo) | (n + BLOCK_N > inner_hi):
                    s = _apply_mask(s, n, mask)
                m_new = gl.maximum(m_i, gl.max(s, 1) * qk_scale)
                alpha = gl.exp2(m_i - m_new)
                e = gl.exp2(s * qk_scale - m_new[:, None])
                m_i, l_i = m_new, l_i * alpha + gl.sum(e, 1)
                # The MMA reads p from registers, which must stay live until here.
                acc = warpgroup_mma_wait(0, [pending_acc, p])[0]
                _release(v_ring, step + j - 1)
                acc *= _like_rows(alpha, acc)[:, None]
                p = _as_operand(e, acc, q.dtype)
            step += count
            done += 1

            # Epilogue: the final P @ V. The output then leaves through the queries' buffer.
            acc = warpgroup_mma_wait(0, [warpgroup_mma(p, _acquire(v_ring, step - 1), acc, is_async=True), p])[0]
            _release(v_ring, step - 1)
            out, lse = softmax_finalize((acc, _like_rows(m_i, acc), _like_rows(l_i, acc)))
            q.store(out.to(q.dtype))
            fence_async_shared()
            tma_store(Out, _coordinates(Out, queries, h, row), _buffer(q_ring, q_step))
            if Lse is not None:
                _store_lse(Lse, lse, problem, queries, h, row)
            if not PREFETCHES_Q:
                tma.store_wait(0)
                _release(q_ring, q_step)
    tma.store_wait(0)


@gluon.jit
def _store_lse(Lse, lse, problem, queries, h, row):
    b, start, length = queries
    packing, sizes = problem
    CuQ, _, _, _ = packing
    _, heads, _, rows, _, _ = sizes
    if CuQ is None:
        h += b * heads
    i = row + gl.arange(0, CONSUMER_ROWS, lse.type.layout)
    gl.store(Lse + h.to(gl.int64) * rows + start + i, lse, i < length)


@gluon.jit(do_not_specialize=["tiles", "seqs", "heads", "group", "sq", "sk", "keys_in_l2", "left", "right", "chunk"])
def warp_specialized_attention_kernel(
    Q,  # descriptors of [batch, head, row, column], or for packed sequences ragged ones of [head, row, column]
    K,
    V,
    Out,
    Lse,  # [batch, heads, sq] or [heads, sq], or None
    CuQ,  # cu_seqlens_q, or None for a dense batch
    UsedQ,  # seqused_q, or None
    CuK,
    UsedK,
    tiles,  # query tiles in all, which the programs share
    seqs,
    heads,
    group,  # query heads for each KV head
    sq,  # the rows of Q, which for packed sequences counts all of them
    sk,
    keys_in_l2,  # how many keys, with their values, may be in use at the same time
    left,
    right,
    chunk,
    scale,
    softcap,
    BLOCK_N: gl.constexpr,
    BLOCK_D: gl.constexpr,
    CONSUMERS: gl.constexpr,
    Q_STAGES: gl.constexpr,  # 1, or 2 to load the next query tile while this one is in use
    KV_STAGES: gl.constexpr,
):
    """Compute attention. Each program loops over its share of the query tiles, which may be just one."""
    rings = (
        _new_ring(Q, Q_STAGES * CONSUMERS, 1),
        _new_ring(K, KV_STAGES, CONSUMERS),
        _new_ring(V, KV_STAGES, CONSUMERS),
    )
    turns = _new_barriers(CONSUMERS, 1)
    fence_async_shared()
    problem = (CuQ, UsedQ, CuK, UsedK), (seqs, heads, group, sq, sk, keys_in_l2)
    outputs, work, scaling = (Out, Lse), (tiles, problem, (left, right, chunk)), (scale, softcap)
    # Every warp group starts with `maxnreg` registers a thread, and the producer's gives most of its own away.
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consumer, (outputs, rings, turns, work, scaling, BLOCK_N, BLOCK_D, 0)),
                (_consumer, (outputs, rings, turns, work, scaling, BLOCK_N, BLOCK_D, 1)),
                (_producer, (Q, K, V, rings, work, BLOCK_N, CONSUMERS)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (outputs, rings, turns, work, scaling, BLOCK_N, BLOCK_D, 0)),
                (_consumer, (outputs, rings, turns, work, scaling, BLOCK_N, BLOCK_D, 1)),
                (_consumer, (outputs, rings, turns, work, scaling, BLOCK_N, BLOCK_D, 2)),
                (_producer, (Q, K, V, rings, work, BLOCK_N, CONSUMERS)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[160, 160, 32],
        )

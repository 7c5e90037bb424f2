"""The Triton kernels of the CUDA backend. `cuda.py` launches them.

`heads` is one layer's tensor of [tokens, query then key then value heads, head size], and `cache` is that layer's
tensor of [key then value heads, slots, head size]. Attention overwrites each query with its output. The length of a
Triton range must be a power of two, so the `PADDED_` sizes are rounded up and the excess is masked.
"""

import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(5)
"""A tile is stored as the fields of `packing.Tile`, in order."""
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["cache_slots"])
def rotate_and_cache(
    heads: tl.tensor,
    cache: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    cache_slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
) -> None:
    """Apply RoPE to one token's queries in place, and write its rotated keys and its values to the KV cache."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, PADDED_HEADS)[:, None]
    element = tl.arange(0, PADDED_HEAD_SIZE // 2)[None, :]
    half: tl.constexpr = HEAD_SIZE // 2
    present = (head < HEADS + 2 * KV_HEADS) & (element < half)

    source = heads + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + element
    first = tl.load(source, present).to(tl.float32)
    second = tl.load(source + half, present).to(tl.float32)
    angle = tl.load(positions + token) * HEAD_SIZE + half + element
    is_value = head >= HEADS + KV_HEADS
    cosine = tl.where(is_value, 1.0, tl.load(cos + angle, element < half).to(tl.float32))
    sine = tl.where(is_value, 0.0, tl.load(signed_sin + angle, element < half).to(tl.float32))
    first, second = first * cosine - second * sine, second * cosine + first * sine

    tl.store(source, first, present & (head < HEADS))
    tl.store(source + half, second, present & (head < HEADS))
    cached = cache + ((head - HEADS).to(tl.int64) * cache_slots + tl.load(slot_mapping + token)) * HEAD_SIZE + element
    tl.store(cached, first, present & (head >= HEADS))
    tl.store(cached + half, second, present & (head >= HEADS))


@triton.jit(do_not_specialize=["cache_slots"])
def paged_attention(
    heads: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    partial_results: tl.tensor,
    partial_log_sums: tl.tensor,
    cache_slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Compute causal attention for the queries of one tile that share a KV head.

    The kernel reads `KEYS` keys at a time, and uses an online softmax. A small decode batch would leave most of the GPU
    idle, so with `SPLIT` each program handles one split of the context, and `merge_splits` combines the results. Only
    one-token tiles may be split.
    """
    tile, kv_head, split = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    fields = tiles + tile * TILE_FIELDS
    first_token, tokens, first_position = tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2)
    context_tokens, block_table = tl.load(fields + 3), block_tables + tl.load(fields + 4)
    if tokens == 0:
        return

    group: tl.constexpr = HEADS // KV_HEADS
    token = tl.arange(0, QUERIES) // group
    head = kv_head * group + tl.arange(0, QUERIES) % group
    element = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    is_query = (token < tokens)[:, None] & (element < HEAD_SIZE)
    query_at = heads + ((first_token + token) * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_SIZE + element
    queries = tl.load(query_at, is_query, 0.0)
    key_head = cache + kv_head * cache_slots * HEAD_SIZE
    value_head = cache + (KV_HEADS + kv_head) * cache_slots * HEAD_SIZE

    keys_per_split = tl.cdiv(context_tokens, tl.num_programs(2) * KEYS) * KEYS
    end = tl.minimum((split + 1) * keys_per_split, context_tokens)
    highest = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, PADDED_HEAD_SIZE], tl.float32)
    for start in range(split * keys_per_split, end, KEYS):
        position = start + tl.arange(0, KEYS)
        block = tl.load(block_table + position // BLOCK_SIZE, position < end, 0).to(tl.int64)
        offset = (block * BLOCK_SIZE + position % BLOCK_SIZE)[:, None] * HEAD_SIZE + element
        is_key = (position < end)[:, None] & (element < HEAD_SIZE)
        keys = tl.load(key_head + offset, is_key, 0.0)
        values = tl.load(value_head + offset, is_key, 0.0)
        # "ieee" keeps float32 from being rounded to TF32. It does not affect the 16-bit types.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (HEAD_SIZE**-0.5 * LOG2_E)
        visible = position[None, :] <= tl.minimum(first_position + token, end - 1)[:, None]
        scores = tl.where(visible, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
        total, highest = total * decay + tl.sum(weights, 1), new_highest

    # The highest score contributes 1 to the total, so this clamp affects only a split that has no keys. The log-sum-exp
    # of such a split stays -inf.
    total = tl.maximum(total, 1.0)
    if SPLIT:
        partial = (tile * HEADS + head) * tl.num_programs(2) + split
        tl.store(partial_results + partial[:, None] * HEAD_SIZE + element, result / total[:, None], is_query)
        tl.store(partial_log_sums + partial, highest + tl.log2(total), token < tokens)
    else:
        tl.store(query_at, result / total[:, None], is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    heads: tl.tensor,
    tiles: tl.tensor,
    partial_results: tl.tensor,
    partial_log_sums: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Combine the splits for one head of one decode row, weighting each by its share of the softmax denominator."""
    tile, head = tl.program_id(0), tl.program_id(1)
    token, tokens = tl.load(tiles + tile * TILE_FIELDS).to(tl.int64), tl.load(tiles + tile * TILE_FIELDS + 1)
    if tokens == 0:
        return
    split, element = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_HEAD_SIZE)
    partial = (tile * HEADS + head) * splits + split
    log_sums = tl.load(partial_log_sums + partial, split < splits, float("-inf"))
    present = (split < splits)[:, None] & (element < HEAD_SIZE)[None, :]
    results = tl.load(partial_results + partial[:, None] * HEAD_SIZE + element[None, :], present, 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(heads + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + element, merged, element < HEAD_SIZE)


@triton.jit
def swiglu(gate_up: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Overwrite `COLUMNS` columns of one token's gate projection with `silu(gate) * up`."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate_at = gate_up + tl.program_id(0).to(tl.int64) * 2 * WIDTH + column
    gate = tl.load(gate_at, column < WIDTH).to(tl.float32)
    up = tl.load(gate_at + WIDTH, column < WIDTH).to(tl.float32)
    tl.store(gate_at, gate * tl.sigmoid(gate) * up, column < WIDTH)


@triton.jit
def rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Normalise one token's hidden state."""
    column = tl.arange(0, PADDED_WIDTH)
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    state = tl.load(hidden + offset, column < WIDTH, 0.0).to(tl.float32)
    scaled = state * tl.load(weight + column, column < WIDTH).to(tl.float32)
    tl.store(normed + offset, scaled * tl.rsqrt(tl.sum(state * state, 0) / WIDTH + epsilon), column < WIDTH)


@triton.jit
def argmax(logits: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Find the argmax of one row of logits. A tie goes to the lowest token id, and a row of NaNs gives token 0."""
    row = tl.program_id(0).to(tl.int64)
    highest = tl.full([COLUMNS], float("-inf"), tl.float32)
    best = tl.zeros([COLUMNS], tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH, float("-inf")).to(tl.float32)
        best, highest = tl.where(values > highest, column, best), tl.where(values > highest, values, highest)
    tl.store(tokens + row, tl.min(tl.where(highest == tl.max(highest, 0), best, WIDTH), 0))

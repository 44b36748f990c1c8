"""The steps of a MoE layer around a peer's two GEMMs, fused as an engine would have them.

A slot is one of a token's choices. `rows` gives each slot's row of the GEMMs, and None means its
own number. Where `scales` are given, the output is FP8, and they are [groups, rows of a group,
blocks of 128 columns] with any strides.
"""

# Triton reads a kernel's annotations itself, and wants none on pointers.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SLOTS = 16
TILE_COLUMNS = 128
COMBINE_COLUMNS = 1024
PACK_SLOTS = 256
E4M3_MAX = tl.constexpr(448.0)


@triton.jit
def route_kernel(
    logits,
    weights,
    ids,
    rows,
    counts,
    capacity,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    renormalize: tl.constexpr,
):
    token = tl.program_id(0)
    choices = tl.arange(0, top_k)
    scores = tl.load(logits + token * experts + tl.arange(0, experts))
    remaining = scores
    chosen = tl.zeros((top_k,), dtype=tl.float32)
    chosen_ids = tl.zeros((top_k,), dtype=tl.int32)
    for choice in tl.static_range(top_k):
        score, expert = tl.max(remaining, 0, return_indices=True)
        chosen = tl.where(choices == choice, score, chosen)
        chosen_ids = tl.where(choices == choice, expert, chosen_ids)
        remaining = tl.where(tl.arange(0, experts) == expert, -float("inf"), remaining)
    peak = tl.max(chosen, 0)
    total = tl.sum(tl.exp(chosen - peak), 0) if renormalize else tl.sum(tl.exp(scores - peak), 0)
    ranks = tl.atomic_add(counts + chosen_ids, 1, sem="relaxed")
    slots = token * top_k + choices
    tl.store(weights + slots, tl.exp(chosen - peak) / total)
    tl.store(ids + slots, chosen_ids)
    tl.store(rows + slots, chosen_ids * capacity + ranks)


def route(
    logits: Tensor, top_k: int, renormalize: bool, capacity: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each slot's weight, expert and row, and each expert's count. Experts are `capacity` apart."""
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, top_k)
    ids, rows = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    counts = ids.new_zeros(experts)
    route_kernel[(tokens,)](
        logits, weights, ids, rows, counts, capacity, experts, top_k, renormalize, num_warps=1
    )
    return weights, ids, rows, counts


@triton.jit
def pack_kernel(
    ids, rows, counts, expert_of_row, slots, alignment, experts: tl.constexpr, block: tl.constexpr
):
    slot = tl.program_id(0) * block + tl.arange(0, block)
    inside = slot < slots
    padded = tl.cdiv(tl.load(counts + tl.arange(0, experts)), alignment) * alignment
    expert = tl.load(ids + slot, mask=inside, other=0)
    row = tl.gather(tl.cumsum(padded, 0) - padded, expert, 0) + tl.load(rows + slot, mask=inside)
    tl.store(rows + slot, row, mask=inside)
    tl.store(expert_of_row + row, expert, mask=inside)


def pack(ids: Tensor, rows: Tensor, counts: Tensor, expert_of_row: Tensor, alignment: int) -> None:
    """Adds to the rows of `route` with no capacity their expert's aligned start."""
    slots = ids.numel()
    pack_kernel[(triton.cdiv(slots, PACK_SLOTS),)](
        ids, rows, counts, expert_of_row, slots, alignment, len(counts), PACK_SLOTS
    )


@triton.jit
def rows_kernel(
    source,
    out,
    rows,
    scales,
    slots,
    group_rows,
    group_stride,
    row_stride,
    block_stride,
    top_k: tl.constexpr,
    width: tl.constexpr,
    tile_slots: tl.constexpr,
    tile_columns: tl.constexpr,
):
    """Copies each slot's token, or with a top_k of 0 applies SwiGLU to its row."""
    blocks: tl.constexpr = (width + tile_columns - 1) // tile_columns
    block = tl.program_id(0) % blocks
    slot = tl.program_id(0) // blocks * tile_slots + tl.arange(0, tile_slots)
    columns = block * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside = (slot < slots)[:, None] & (columns < width)
    row = slot if rows is None else tl.load(rows + slot, mask=slot < slots, other=0).to(tl.int32)
    start = row.to(tl.int64)[:, None] * width
    if top_k > 0:
        token = (slot // top_k).to(tl.int64)[:, None]
        values = tl.load(source + token * width + columns, mask=inside, other=0).to(tl.float32)
    else:
        gate = tl.load(source + 2 * start + columns, mask=inside, other=0).to(tl.float32)
        up = tl.load(source + 2 * start + width + columns, mask=inside, other=0).to(tl.float32)
        values = gate * tl.sigmoid(gate) * up
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / E4M3_MAX
        place = row // group_rows * group_stride + row % group_rows * row_stride
        tl.store(scales + place + block * block_stride, scale, mask=slot < slots)
        values *= (1 / scale)[:, None]
    tl.store(out + start + columns, values, mask=inside)


def _fill_rows(
    source: Tensor, out: Tensor, rows: Tensor | None, scales: Tensor | None, top_k: int
) -> None:
    slots, width = len(out) if rows is None else rows.numel(), out.shape[-1]
    layout = (1, 0, 0, 0) if scales is None else (scales.shape[1], *scales.stride())
    tiles = triton.cdiv(slots, TILE_SLOTS) * triton.cdiv(width, TILE_COLUMNS)
    rows_kernel[(tiles,)](
        source, out, rows, scales, slots, *layout, top_k, width, TILE_SLOTS, TILE_COLUMNS
    )


def scatter(x: Tensor, out: Tensor, rows: Tensor | None, scales: Tensor | None) -> None:
    _fill_rows(x, out, rows, scales, top_k=1 if rows is None else rows.shape[1])


def swiglu(
    gate_up: Tensor, out: Tensor, rows: Tensor | None = None, scales: Tensor | None = None
) -> None:
    _fill_rows(gate_up, out, rows, scales, top_k=0)


@triton.jit
def combine_kernel(
    products, rows, weights, out, top_k: tl.constexpr, width: tl.constexpr, block: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    total = tl.zeros((block,), dtype=tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        row = slot if rows is None else tl.load(rows + slot).to(tl.int64)
        values = tl.load(products + row * width + columns, mask=inside).to(tl.float32)
        total += tl.load(weights + slot) * values
    tl.store(out + token * width + columns, total, mask=inside)


def combine(products: Tensor, weights: Tensor, rows: Tensor | None = None) -> Tensor:
    (tokens, top_k), width = weights.shape, products.shape[-1]
    out = products.new_empty(tokens, width)
    combine_kernel[(tokens, triton.cdiv(width, COMBINE_COLUMNS))](
        products, rows, weights, out, top_k, width, COMBINE_COLUMNS
    )
    return out

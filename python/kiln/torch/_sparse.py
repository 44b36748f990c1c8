"""Choosing the keys that sparse attention reads."""

from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.torch._dispatch import describe, run


def index_scores(
    q: Tensor,
    k: Tensor,
    q_starts: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    weights: Tensor | None = None,
    k_scale: Tensor | None = None,
    scores: Tensor | None = None,
    **fields: Any,
) -> tuple[Tensor, Tensor]:
    """An indexer's scores and each token's count of them, as `top_k` takes both.

    The tensors are those of `kiln_indexer_args`. If `scores` is None, it is allocated for all the
    keys that `block_table` can hold. `fields` are further descriptor fields, such as `key_tokens`
    or `sparse_block`.
    """
    if q.dim() != 3 or k.dim() != 3 or block_table.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"q, k and block_table have {q.dim()}, {k.dim()} and {block_table.dim()} axes; pass "
            "them as [tokens, heads, dim], [pages, page_size, dim] and [requests, max_pages]"
        )
    tokens, heads, dim = q.shape
    descriptor = describe(
        "indexer",
        dtype=q.dtype if q.element_size() > 1 else None,
        kv_dtype=k.dtype,
        q_heads=heads,
        head_dim=dim,
        page_size=k.shape[1],
        **fields,
    )
    if scores is None:
        block = fields.get("sparse_block")
        columns = -(-block_table.shape[1] * k.shape[1] // (block or 1))
        columns += 1 if fields.get("open_block") else 0
        # Rows start on whole sectors of memory.
        shape = (tokens, heads if block else 1, -(-columns // 8) * 8)
        scores = q.new_empty(shape, dtype=torch.float32)
    lens = q.new_empty((tokens,), dtype=torch.int32)
    run(
        descriptor,
        q=q,
        k=k,
        k_scale=k_scale,
        weights=weights,
        q_starts=q_starts,
        kv_lens=kv_lens,
        block_table=block_table,
        scores=scores,
        lens=lens,
    )
    return scores, lens


def top_k(
    scores: Tensor,
    lens: Tensor | None = None,
    *,
    k: int,
    q_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    page_size: int = 0,
) -> Tensor:
    """The columns of each row's `k` highest scores, ascending and padded with -1.

    The tensors are those of `kiln_top_k_args`. With `page_size`, cache slots stand for the columns.
    """
    if scores.dim() != 3:
        raise kiln.InvalidArgumentError(
            f"scores has {scores.dim()} axes; pass it as [tokens, heads, columns]"
        )
    tokens, heads, _ = scores.shape
    descriptor = describe("top_k", top_k=k, heads=heads, page_size=page_size)
    indices = scores.new_empty((tokens, heads, max(k, 0)), dtype=torch.int32)
    run(
        descriptor,
        scores=scores,
        lens=lens,
        indices=indices,
        q_starts=q_starts,
        block_table=block_table,
    )
    return indices

"""Embedding rows from a table that stays in pinned host memory."""

from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.torch._dispatch import describe, run


def row_gather(
    table: Tensor,
    indices: Tensor,
    *,
    table_scale: Tensor | float | None = None,
    first_row: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """`table[indices - first_row]` as `[tokens, heads, head_dim]`, or zeros where it has no row.

    The tensors are those of `kiln_row_gather_args`. An FP8 table gives bfloat16, unless `out` is
    float16.
    """
    if indices.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"indices has {indices.dim()} axes; pass it as [tokens, heads]"
        )
    given = {"indices": indices, "table_scale": table_scale, "first_row": first_row}
    return _gather(table, indices, indices.shape[1], 0, out, given)


def ngram_gather(
    table: Tensor,
    token_ids: Tensor,
    multipliers: Tensor,
    head_sizes: Tensor,
    head_offsets: Tensor,
    *,
    pad_token: int,
    stop_at_pad: bool = False,
    history: Tensor | None = None,
    q_starts: Tensor | None = None,
    table_scale: Tensor | float | None = None,
    first_row: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """As `row_gather`, with the indices hashed from each token and those before it."""
    if token_ids.dim() != 1 or multipliers.dim() != 1 or head_sizes.dim() != 1:
        raise kiln.InvalidArgumentError(
            f"token_ids, multipliers and head_sizes have {token_ids.dim()}, {multipliers.dim()} "
            f"and {head_sizes.dim()} axes; pass them as [tokens], [ngram] and [heads]"
        )
    given = {
        "token_ids": token_ids,
        "history": history,
        "q_starts": q_starts,
        "multipliers": multipliers,
        "head_sizes": head_sizes,
        "head_offsets": head_offsets,
        "pad_token": pad_token,
        "stop_at_pad": int(stop_at_pad),
        "table_scale": table_scale,
        "first_row": first_row,
    }
    return _gather(table, token_ids, head_sizes.shape[0], multipliers.shape[0], out, given)


def _gather(
    table: Tensor, ids: Tensor, heads: int, ngram: int, out: Tensor | None, given: dict[str, Any]
) -> Tensor:
    if table.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"table has {table.dim()} axes; pass it as [rows, head_dim]"
        )
    if out is None:
        dtype = torch.bfloat16 if table.element_size() == 1 else table.dtype
        out = ids.new_empty((ids.shape[0], heads, table.shape[1]), dtype=dtype)
    descriptor = describe(
        "row_gather",
        dtype=out.dtype,
        table_dtype=table.dtype,
        heads=heads,
        head_dim=table.shape[1],
        ngram=ngram,
    )
    run(descriptor, out=out, table=table, **given)
    return out

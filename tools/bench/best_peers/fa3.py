"""FlashAttention-3. For MLA, the rope part is its query and key, and the latent part its `qv`."""

from functools import partial
from typing import Any

import torch
from attention_task import Batch
from flash_attn_interface import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from peer import Run

from best_peers import Builders

# Its own choice, and none.
SPLITS = {"split": 0, "unsplit": 1}


def mask_of(batch: Batch) -> dict[str, Any]:
    # Its window leaves out the query's own key.
    window = (batch.window - 1, 0) if batch.window else (-1, -1)
    return {"causal": batch.causal and not batch.top_k, "window_size": window}


def stacked(batch: Batch, pack_gqa: bool) -> Run:
    qkv = [t.unflatten(0, (len(batch.q_lens), -1)) for t in (batch.q, batch.k, batch.v)]
    return lambda: flash_attn_func(*qkv, pack_gqa=pack_gqa, **mask_of(batch)).flatten(0, 1)


def ragged(batch: Batch, pack_gqa: bool) -> Run:
    return partial(
        flash_attn_varlen_func,
        batch.q,
        batch.k,
        batch.v,
        batch.q_starts,
        batch.kv_starts,
        max(batch.q_lens),
        max(batch.kv_lens),
        pack_gqa=pack_gqa,
        **mask_of(batch),
    )


def paged(batch: Batch, splits: int, scheduled: bool) -> Run:
    q, k, v = batch.q, batch.k, batch.v
    options = {"num_splits": splits, "pack_gqa": True, **mask_of(batch)}
    if batch.top_k:
        # Each query is a request, whose indices are its pages of one key.
        q, k, v, table = q[:, None], k[:, None], v[:, None], batch.indices
        lens, max_q_len = torch.full_like(table[:, 0], batch.top_k).contiguous(), 1
    else:
        table, lens, max_q_len = batch.page_table, batch.kv_lens_tensor, max(batch.q_lens)
        if len(set(batch.q_lens)) == 1:
            q = q.unflatten(0, (-1, max_q_len))
        else:
            options["cu_seqlens_q"] = batch.q_starts
    q_latent = q[..., : batch.latent_dim] if batch.latent_dim else None
    q, k = q[..., batch.latent_dim :], k[..., batch.latent_dim :]
    if scheduled:
        page_size = k.shape[1]
        options["scheduler_metadata"] = get_scheduler_metadata(
            len(lens),
            max_q_len,
            table.shape[1] * page_size,
            batch.q_heads,
            batch.kv_heads,
            q.shape[-1],
            lens,
            qkv_dtype=q.dtype,
            headdim_v=batch.value_dim,
            page_size=page_size,
            **options,
        )
    return lambda: flash_attn_with_kvcache(
        q,
        k,
        v,
        qv=q_latent,
        cache_seqlens=lens,
        page_table=table,
        max_seqlen_q=max_q_len,
        **options,
    ).flatten(0, -3)


def builders(batch: Batch) -> Builders:
    if batch.q.dtype != batch.k.dtype:
        return {}
    if batch.top_k:
        return {"unsplit, scheduled": partial(paged, batch, 1, scheduled=True)}
    if batch.page_size:
        return {
            name + (", scheduled" if scheduled else ""): partial(paged, batch, splits, scheduled)
            for name, splits in SPLITS.items()
            for scheduled in (False, True)
        }
    layouts = (ragged, stacked) if batch.uniform else (ragged,)
    packings = (False, True) if batch.q_heads > batch.kv_heads else (False,)
    return {
        layout.__name__ + (", packed" if pack_gqa else ""): partial(layout, batch, pack_gqa)
        for layout in layouts
        for pack_gqa in packings
    }

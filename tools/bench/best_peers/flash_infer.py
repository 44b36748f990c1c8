"""FlashInfer, with the backends that win on each kind of batch."""

from functools import cache, partial
from itertools import accumulate
from typing import Any

import flashinfer
import torch
from attention_task import Batch, integers
from peer import Run

from best_peers import Builders

WORKSPACE_BYTES = 384 << 20
LONGEST_DECODE = 16


@cache
def workspace(backend: str) -> torch.Tensor:
    """One for each backend, since xqa keeps semaphores in it that must start at zero."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def page_starts(batch: Batch) -> torch.Tensor:
    return integers([0, *accumulate(batch.page_counts)])


def page_lists(batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return page_starts(batch), batch.pages, (batch.kv_lens_tensor - 1) % batch.page_size + 1


def sizes(batch: Batch) -> tuple[int, int, int]:
    return batch.q_heads, batch.kv_heads, batch.head_dim


def types(batch: Batch) -> dict[str, Any]:
    return {"q_data_type": batch.q.dtype, "kv_data_type": batch.k.dtype}


def prefill_options(batch: Batch) -> dict[str, Any]:
    mask = {"causal": batch.causal, "window_left": batch.window - 1}
    return {"head_dim_vo": batch.value_dim, "o_data_type": batch.out_dtype, **mask, **types(batch)}


def fa2_decode(batch: Batch, split: bool) -> Run:
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace("fa2"), use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        *page_lists(batch),
        *sizes(batch),
        batch.page_size,
        window_left=batch.window - 1,
        q_len_per_req=batch.q_lens[0],
        disable_split_kv=not split,
        **types(batch),
    )
    return partial(wrapper.run, batch.q, (batch.k, batch.v), out=batch.new_out())


def xqa(batch: Batch) -> Run:
    return partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        batch.q,
        (batch.k, batch.v),
        workspace("xqa"),
        batch.page_table,
        batch.kv_lens_tensor.view(torch.uint32),
        max(batch.kv_lens),
        bmm1_scale=batch.scale,
        window_left=batch.window - 1,
    )


def persistent(batch: Batch) -> Run:
    wrapper = flashinfer.BatchAttention()
    lists = (batch.q_starts, page_starts(batch), batch.pages, batch.kv_lens_tensor)
    wrapper.plan(
        *lists, *sizes(batch), batch.value_dim, batch.page_size, batch.causal, **types(batch)
    )
    return lambda: wrapper.run(batch.q, (batch.k, batch.v))[0]


def fa3_paged(batch: Batch) -> Run:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace("fa3"), backend="fa3")
    wrapper.plan(
        batch.q_starts, *page_lists(batch), *sizes(batch), batch.page_size, **prefill_options(batch)
    )
    # It would zero an output of its own making.
    return partial(wrapper.run, batch.q, (batch.k, batch.v), out=batch.new_out())


def fa3_ragged(batch: Batch) -> Run:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace("fa3"), backend="fa3")
    wrapper.plan(batch.q_starts, batch.kv_starts, *sizes(batch), **prefill_options(batch))
    qkv = (batch.q, batch.k, batch.v)
    scales = [torch.ones(t.shape[1], device="cuda") for t in qkv if t.element_size() == 1]
    return partial(wrapper.run, *qkv, *scales, out=batch.new_out())


def fa3_mla(batch: Batch) -> Run:
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace("fa3"), backend="fa3")
    lists = (batch.q_starts, page_starts(batch), batch.pages, batch.kv_lens_tensor)
    parts = [batch.latent_dim, batch.head_dim - batch.latent_dim]
    causal = batch.causal and max(batch.q_lens) > 1
    wrapper.plan(
        *lists, batch.q_heads, *parts, batch.page_size, causal, batch.scale, **types(batch)
    )
    q, kv = batch.q.split(parts, -1), batch.k.squeeze(2).split(parts, -1)
    return partial(wrapper.run, *q, *kv, out=batch.new_out())


def builders(batch: Batch) -> Builders:
    if batch.top_k:
        return {}
    if batch.latent_dim:
        return {"fa3": partial(fa3_mla, batch)}
    if not batch.page_size:
        return {"fa3": partial(fa3_ragged, batch)}
    settings: Builders = {}
    if len(set(batch.q_lens)) > 1 or batch.q_lens[0] > LONGEST_DECODE:
        settings["fa3"] = partial(fa3_paged, batch)
    elif batch.k.element_size() == 1 and batch.q_lens[0] == 1:
        settings["xqa"] = partial(xqa, batch)
    else:
        settings["fa2"] = partial(fa2_decode, batch, split=True)
        settings["fa2, unsplit"] = partial(fa2_decode, batch, split=False)
    if not batch.uniform and not batch.window:
        settings["persistent"] = partial(persistent, batch)
    return settings

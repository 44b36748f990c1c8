"""FlashMLA's dense decode and sparse prefill."""

from functools import partial

from attention_task import Batch
from flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from peer import Run

from best_peers import Builders

PAGE_SIZE = 64


def dense(batch: Batch) -> Run:
    q = batch.q.unflatten(0, (len(batch.q_lens), -1))
    # The first call fills it, which comes before any capture.
    schedule, _ = get_mla_metadata()
    pages = (batch.k, batch.page_table, batch.kv_lens_tensor)
    return lambda: flash_mla_with_kvcache(
        q, *pages, batch.latent_dim, schedule, causal=batch.causal
    )[0].flatten(0, 1)


def sparse(batch: Batch) -> Run:
    return lambda: flash_mla_sparse_fwd(batch.q, batch.k, batch.indices[:, None], batch.scale)[0]


def builders(batch: Batch) -> Builders:
    if not batch.latent_dim or batch.k.element_size() == 1:
        return {}
    if batch.top_k:
        return {"sparse": partial(sparse, batch)}
    fits = batch.page_size == PAGE_SIZE and len(set(batch.q_lens)) == 1
    return {"dense": partial(dense, batch)} if fits else {}

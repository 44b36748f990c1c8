"""cuDNN, FlashAttention-2 and FlexAttention. None is given pages, so they serve as controls."""

from collections.abc import Iterator
from functools import partial

import torch
from attention_task import Batch
from peer import Row, Run, Setting
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention


def stacked(batch: Batch, head_major: bool) -> list[torch.Tensor]:
    """Q, K and V of a uniform batch as [requests, heads, length, dim]."""
    requests = len(batch.q_lens)
    q, k, v = (t.unflatten(0, (requests, -1)).transpose(1, 2) for t in (batch.q, batch.k, batch.v))
    return [q, k.contiguous(), v.contiguous()] if head_major else [q, k, v]


def sdpa(backend: SDPBackend, qkv: list[torch.Tensor], causal: bool) -> torch.Tensor:
    q, k, v = qkv
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def sdpa_fits(batch: Batch) -> bool:
    """SDPA has no window, and aligns the first query with the first key, not last with last."""
    aligned = not batch.causal or batch.q_lens[0] in (1, batch.kv_lens[0])
    return batch.uniform and aligned and not batch.window


def ragged_flash(batch: Batch) -> Run:
    # FlashAttention's window leaves out the query's own key.
    window = {"window_size_left": batch.window - 1, "window_size_right": 0} if batch.window else {}
    return lambda: torch.ops.aten._flash_attention_forward(
        batch.q,
        batch.k,
        batch.v,
        batch.q_starts,
        batch.kv_starts,
        max(batch.q_lens),
        max(batch.kv_lens),
        0.0,  # dropout_p
        batch.causal,
        False,  # return_debug_mask
        **window,
    )[0]


def flex(batch: Batch) -> Run:
    q_len, kv_len = batch.q_lens[0], batch.kv_lens[0]
    shift, window = kv_len - q_len, batch.window or kv_len

    def visible(
        _request: torch.Tensor, _head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        return (key <= query + shift) & (key > query + shift - window)

    masked = batch.causal and (q_len > 1 or batch.window > 0)
    mask = create_block_mask(visible, None, None, q_len, kv_len, device="cuda") if masked else None
    # Past a few shapes, torch.compile would fall back to the eager version.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    q, k, v = stacked(batch, head_major=False)
    return partial(compiled, q, k, v, block_mask=mask, enable_gqa=True)


def attention_settings(row: Row, with_flex: bool) -> Iterator[Setting]:
    batch = Batch({**row, "page_size": 0})

    def check(out: torch.Tensor) -> None:
        batch.check(out.transpose(1, 2).flatten(0, 1) if out.dim() == 4 else out)

    control = partial(Setting, check=check, stateless=True, control=True)
    flash_fits = batch.k.shape == batch.v.shape
    if sdpa_fits(batch):
        causal = batch.causal and batch.q_lens[0] > 1
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION}
        if flash_fits:
            backends["FA2"] = SDPBackend.FLASH_ATTENTION
        for layout, head_major in (("token-major", False), ("head-major", True)):
            qkv = stacked(batch, head_major)
            for peer, backend in backends.items():
                yield control(peer, partial(sdpa, backend, qkv, causal), name=layout)
    elif flash_fits:
        yield control("FA2", ragged_flash(batch))
    if with_flex and batch.uniform:
        yield control("Flex", flex(batch))

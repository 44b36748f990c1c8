from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import kiln
import kiln.torch
from kiln.flash_attn import _options
from kiln.flash_attn._cache import Cache, open_cache
from kiln.flash_attn._options import refuse, vector_rows


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    qv: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """Attention over a cache, after rotating `k` and `v` and writing them at `cache_seqlens`.

    `q` is [batch, length, heads, dim], or packed with `cu_seqlens_q`, and so is the result.
    `return_softmax_lse` gives (out, lse), with lse of [batch, heads, length] or [heads, tokens].
    """
    _options.refuse_others(qv, pack_gqa, sm_margin)
    refuse("scheduler_metadata", scheduler_metadata is not None, "Kiln needs none")
    _require(block_table is None or page_table is None, "pass block_table or page_table, not both")
    _require((k is None) == (v is None), "pass both k and v, or neither")
    _require((rotary_cos is None) == (rotary_sin is None), "pass both rotary_cos and rotary_sin")
    _require(rotary_cos is None or k is not None, "rotary_cos needs k and v")
    _require(rotary_seqlens is None or rotary_cos is not None, "rotary_seqlens needs rotary_cos")
    _require(k is None or cache_seqlens is not None, "k and v need cache_seqlens, to place them")
    _require(cu_seqlens_k_new is None or k is not None, "cu_seqlens_k_new needs k and v")
    _require(k_cache.dim() == v_cache.dim() == 4, "k_cache and v_cache must have four axes")
    refuse("rotary_cos", rotary_cos is not None and q.element_size() == 1, "rotate before FP8")
    # All of this may refuse, so it comes before the cache is written.
    options = {
        **_options.masking(causal, window_size, attention_chunk),
        **_options.scoring(softmax_scale, softcap, alibi_slopes),
        **_options.splitting(num_splits),
    }
    queries = _pack(q, cu_seqlens_q, "q", "cu_seqlens_q")
    requests = queries.starts.shape[0] - 1
    table = page_table if block_table is None else block_table
    _require(
        table is not None or cache_batch_idx is not None or k_cache.shape[0] >= requests,
        "k_cache holds fewer sequences than q; pass cache_batch_idx or a block_table",
    )
    cache = open_cache(k_cache, v_cache, table, cache_batch_idx, requests)
    kv_starts = cache.kv_starts(cache_leftpad)

    if cache_seqlens is None:
        cache_seqlens = cache.capacity
    if not isinstance(cache_seqlens, Tensor):
        new = k.shape[1] if k is not None and cu_seqlens_k_new is None else 0
        _require(
            0 <= cache_seqlens <= cache.capacity - new,
            "cache_seqlens and the new keys pass the end of the cache; make the cache longer",
        )
        cache_seqlens = queries.starts.new_full((requests,), cache_seqlens)
    kv_ends = cache_seqlens.contiguous()
    q_rows = queries.rows
    if k is not None and v is not None:
        keys = _pack(k, cu_seqlens_k_new, "k", "cu_seqlens_k_new")
        _require(keys.starts.shape[0] - 1 == requests, "k and q must have the same batch size")
        rotary = None
        if rotary_cos is not None and rotary_sin is not None:
            origins = cache_seqlens if rotary_seqlens is None else rotary_seqlens
            rotary = _Rotary(rotary_cos, rotary_sin, rotary_interleaved, origins)
            # Otherwise FlashAttention puts all of a request's queries at its first new position.
            advances = causal or max(window_size) >= 0 or attention_chunk > 0
            q_rows = _rotate(queries, rotary, advances)
        # A token past its sequence's room is dropped, since it would land in another's.
        kv_ends = (kv_ends + keys.starts.diff()).clamp(max=cache.capacity)
        _append(cache, keys, v, cache_seqlens, kv_ends, rotary, k_descale, v_descale)

    lse = None
    if return_softmax_lse:
        lse = q.new_empty((q_rows.shape[1], q_rows.shape[0]), dtype=torch.float32)
    out = kiln.torch.attention(
        q_rows,
        cache.k,
        cache.v,
        queries.starts,
        kv_starts=kv_starts,
        kv_lens=kv_ends if cache_leftpad is None else kv_ends - cache_leftpad,
        block_table=cache.block_table,
        lse=None if lse is None else lse.T,
        max_q_len=q.shape[1] if cu_seqlens_q is None else max_seqlen_q or 0,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        **options,
    )
    if cu_seqlens_q is None:
        out = torch.unflatten(out, 0, q.shape[:2])
        if lse is not None:
            lse = torch.unflatten(lse, 1, q.shape[:2]).transpose(0, 1).contiguous()
    return (out, lse) if return_softmax_lse else out


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise kiln.InvalidArgumentError(message)


@dataclass
class _Packed:
    rows: Tensor
    starts: Tensor

    def locate(self) -> tuple[Tensor, Tensor]:
        """Each row's request, and its place there. Rows past the last request count on in that."""
        rows = torch.arange(self.rows.shape[0], dtype=torch.int32, device=self.rows.device)
        requests = torch.bucketize(rows, self.starts[1:-1], right=True)
        return requests, rows - self.starts[requests]


def _pack(tensor: Tensor, starts: Tensor | None, name: str, starts_name: str) -> _Packed:
    _require(
        tensor.dim() == (4 if starts is None else 3),
        f"{name} must be [batch, length, heads, dim], or [tokens, heads, dim] with {starts_name}",
    )
    if starts is None:
        batch, length = tensor.shape[:2]
        starts = torch.arange(batch + 1, dtype=torch.int32, device=tensor.device)
        starts = starts if length == 1 else starts * length
    return _Packed(vector_rows(tensor.flatten(0, -3)), starts)


@dataclass
class _Rotary:
    cos: Tensor
    sin: Tensor
    interleaved: bool
    origins: Tensor

    def arguments(self, requests: Tensor, offsets: Tensor | int) -> dict[str, Any]:
        """Kiln reads one table of both halves. Joining only the rows in use keeps that cheap."""
        positions = (self.origins[requests] + offsets).clamp(max=self.cos.shape[0] - 1)
        return {
            "cos_sin": torch.cat([self.cos[positions], self.sin[positions]], -1),
            "positions": torch.arange(positions.shape[0], device=positions.device),
            "rope_interleaved": self.interleaved,
        }


def _rotate(queries: _Packed, rotary: _Rotary, advances: bool) -> Tensor:
    """A rotated copy, made by appending the queries to a new cache as its keys."""
    requests, offsets = queries.locate()
    arguments = rotary.arguments(requests, offsets if advances else 0)
    rotated = queries.rows.new_empty(queries.rows.shape)
    least_values = queries.rows[..., :8]
    unused = least_values.new_empty(least_values.shape)
    slots = arguments["positions"]
    kiln.torch.append(queries.rows, least_values, rotated, unused, slots, **arguments)
    return rotated


def _append(
    cache: Cache,
    keys: _Packed,
    values: Tensor,
    lengths: Tensor,
    ends: Tensor,
    rotary: _Rotary | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    new_k, new_v = keys.rows, vector_rows(values.flatten(0, -3))
    if new_k.element_size() == 1:
        # Already quantised. Widened and stored with no scale, they keep their bits.
        new_k, new_v, k_scale, v_scale = new_k.bfloat16(), new_v.bfloat16(), None, None
    refuse(
        "k_descale or v_descale for each sequence, beside 16-bit k and v",
        any(scale is not None and scale.dim() == 2 for scale in (k_scale, v_scale)),
        "pass k and v in FP8, or one descale for each head",
    )
    requests, offsets = keys.locate()
    positions = lengths[requests] + offsets
    used = positions < ends[requests]
    kiln.torch.append(
        new_k,
        new_v,
        cache.k,
        cache.v,
        cache.slots(requests, positions.where(used, 0)).where(used, -1),
        k_scale=k_scale,
        v_scale=v_scale,
        **(rotary.arguments(requests, offsets) if rotary else {}),
    )

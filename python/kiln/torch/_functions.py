"""Operations whose descriptors follow from their tensors."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.torch._autograd import refuse_gradients
from kiln.torch._dispatch import derived_runner, describe, run

_Declarations = tuple[tuple[str, str], ...]
_INPUT_TYPES = {
    torch.int32: "int32",
    torch.float32: "float32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    *,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    scale: float = 0.0,
    max_q_len: int = 0,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    ascending: Collection[str] = (),
    **fields: Any,
) -> Tensor:
    """Attention over a ragged batch. Returns `out`, which is allocated if it is None.

    The tensors are those of `kiln_attention_args`, and `k` is paged if it has four axes. `fields`
    are further descriptor fields, such as `causal`, `window`, `soft_cap` or `mask`. `ascending`
    names the `inputs` that are declared so.
    """
    if out is None:
        dtype = q.dtype if q.element_size() > 1 else torch.bfloat16
        out = q.new_empty((*q.shape[:-1], *v.shape[-1:]), dtype=dtype)
    if inputs:
        fields["inputs"] = _declarations(inputs, ascending)
    derived_runner(_spell_attention, (q, k, v, out, sinks, alibi_slopes), fields, "q")(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        q_starts=q_starts,
        kv_starts=kv_starts,
        kv_lens=kv_lens,
        block_table=block_table,
        scale=scale,
        max_q_len=max_q_len,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        inputs=inputs or None,
    )
    if torch.is_grad_enabled():
        return refuse_gradients(out, q, k, v, sinks, alibi_slopes, *(inputs or {}).values())
    return out


def append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    q: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    **fields: Any,
) -> None:
    """Writes new keys and values into a cache. With `cos_sin` it rotates them, and `q` in place.

    The tensors are those of `kiln_append_args`. `fields` are further descriptor fields, such as
    `rope_interleaved` or `kv_scales`.
    """
    derived_runner(_spell_append, (k, v, k_cache, v_cache, cos_sin), fields, "k")(
        k=k,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=slots,
        positions=positions,
        cos_sin=cos_sin,
        q=q,
        k_scale=k_scale,
        v_scale=v_scale,
    )


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    out: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """Experts of `x`'s dtype, on tokens that are already routed. Returns `out`.

    The tensors are those of `kiln_moe_args`. `fields` are further descriptor fields, such as
    `activation` or `gate_up_layout`. Quantised weights and routing go through `run`.
    """
    if down.dim() != 3 or expert_ids.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"down and expert_ids have {down.dim()} and {expert_ids.dim()} axes; pass them as "
            "[experts, hidden, intermediate] and [tokens, top_k]"
        )
    local_experts, hidden, intermediate = down.shape
    descriptor = describe(
        "moe",
        dtype=x.dtype,
        experts=local_experts if expert_map is None else expert_map.numel(),
        local_experts=local_experts,
        top_k=expert_ids.shape[1],
        hidden=hidden,
        intermediate=intermediate,
        bias=gate_up_bias is not None or down_bias is not None,
        **fields,
    )
    if out is None:
        out = x.new_empty(x.shape)
    run(
        descriptor,
        x=x,
        out=out,
        gate_up=gate_up,
        down=down,
        expert_ids=expert_ids,
        expert_weights=expert_weights,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
    )
    if torch.is_grad_enabled():
        return refuse_gradients(out, x, gate_up, down, expert_weights, gate_up_bias, down_bias)
    return out


def _spell_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    /,
    inputs: _Declarations = (),
    **fields: Any,
) -> str:
    if q.dim() != 3 or k.dim() not in (3, 4) or v.dim() != k.dim():
        raise kiln.InvalidArgumentError(
            f"q, k and v have {q.dim()}, {k.dim()} and {v.dim()} axes; pass q as [tokens, heads, "
            "dim], and k and v likewise or as [pages, page_size, heads, dim]"
        )
    return describe(
        "attention",
        dtype=q.dtype,
        kv_dtype=k.dtype,
        out_dtype=out.dtype,
        q_heads=q.shape[1],
        kv_heads=k.shape[-2],
        head_dim=q.shape[2],
        value_dim=v.shape[-1],
        page_size=k.shape[1] if k.dim() == 4 else 0,
        sinks=sinks is not None,
        alibi=alibi_slopes is not None,
        inputs=dict(inputs) or None,
        **fields,
    )


def _spell_append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cos_sin: Tensor | None, /, **fields: Any
) -> str:
    if k.dim() != 3 or v.dim() != 3:
        raise kiln.InvalidArgumentError(
            f"k and v have {k.dim()} and {v.dim()} axes; pass each as [tokens, heads, dim]"
        )
    return describe(
        "append",
        dtype=k.dtype,
        kv_dtype=v_cache.dtype,
        kv_heads=k.shape[1],
        head_dim=k.shape[2],
        value_dim=v.shape[2],
        page_size=k_cache.shape[1] if k_cache.dim() == 4 else 0,
        rope_dim=0 if cos_sin is None else cos_sin.shape[-1],
        **fields,
    )


def _declarations(inputs: Mapping[str, Tensor], ascending: Collection[str]) -> _Declarations:
    if isinstance(ascending, str):  # in which `in` would find parts of names
        ascending = (ascending,)
    declarations = {}
    for name, tensor in inputs.items():
        if tensor.dtype not in _INPUT_TYPES:
            raise kiln.InvalidArgumentError(
                f"the input {name} is {tensor.dtype}; pass int32, float32, bfloat16 or float16"
            )
        axes = f"[{','.join(':' * tensor.dim())}]" if tensor.dim() else ""
        order = " ascending" if name in ascending else ""
        declarations[name] = _INPUT_TYPES[tensor.dtype] + axes + order
    return tuple(declarations.items())

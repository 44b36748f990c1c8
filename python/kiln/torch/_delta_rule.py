"""KDA and Gated DeltaNet, with a descriptor that follows from the tensors."""

from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.torch._autograd import refuse_gradients
from kiln.torch._dispatch import describe, run


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    a_log: Tensor,
    gate_bias: Tensor,
    gate_bound: float | None = None,
    q_starts: Tensor | None = None,
    state_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    out: Tensor | None = None,
    scale: float = 0,
    max_q_len: int = 0,
    conv_weight: Tensor | None = None,
    conv_state: Tensor | None = None,
    out_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    draft_lens: Tensor | None = None,
    accepted_lens: Tensor | None = None,
    drafts: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """Runs a batch through a delta rule, updates `state` in place and returns `out`.

    The tensors are those of `kiln_delta_rule_args`. A `gate` with one logit for each head is Gated
    DeltaNet's. Without a `gate_bound` the gate is a softplus. `fields` are further descriptor
    fields: `out_norm`, which an `out_gate` needs, and `norm_eps`.
    """
    if q.dim() != 3 or v.dim() != 3:
        raise kiln.InvalidArgumentError(
            f"q and v have {q.dim()} and {v.dim()} axes; pass each as [tokens, heads, dim]"
        )
    if drafts is not None and drafts.dim() != 4:
        raise kiln.InvalidArgumentError(
            f"drafts has {drafts.dim()} axes; pass it as "
            "[slots, draft_tokens, value_heads, 2 * head_dim + value_dim]"
        )
    descriptor = describe(
        "delta_rule",
        dtype=q.dtype,
        heads=q.shape[1],
        value_heads=v.shape[1],
        head_dim=q.shape[2],
        value_dim=v.shape[2],
        decay="head" if gate.dim() == 2 else "channel",
        gate="softplus" if gate_bound is None else "bounded",
        gate_bound=gate_bound,
        state_dtype=None if state.dtype == torch.float32 else state.dtype,
        conv_taps=None if conv_weight is None else conv_weight.shape[-1],
        draft_tokens=None if drafts is None else drafts.shape[1],
        **fields,
    )
    if out is None:
        out = v.new_empty(v.shape)
    run(
        descriptor,
        q=q,
        k=k,
        v=v,
        gate=gate,
        beta=beta,
        out=out,
        a_log=a_log,
        gate_bias=gate_bias,
        state=state,
        q_starts=q_starts,
        state_slots=state_slots,
        has_state=has_state,
        scale=scale,
        max_q_len=max_q_len,
        conv_weight=conv_weight,
        conv_state=conv_state,
        out_gate=out_gate,
        norm_weight=norm_weight,
        draft_lens=draft_lens,
        accepted_lens=accepted_lens,
        drafts=drafts,
    )
    if torch.is_grad_enabled():
        weights = (a_log, gate_bias, conv_weight, norm_weight)
        return refuse_gradients(out, q, k, v, gate, beta, out_gate, *weights)
    return out

"""The two halves of a Mamba layer between its projections."""

import torch
from torch import Tensor

import kiln
from kiln.torch._autograd import refuse_gradients
from kiln.torch._dispatch import describe, run


def short_conv(
    x: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    *,
    conv_bias: Tensor | None = None,
    q_starts: Tensor | None = None,
    state_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    out: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    """A causal depthwise convolution, which updates `conv_state`. Returns `out`.

    The tensors are those of `kiln_short_conv_args`. `activation` is "silu" or "none".
    """
    if conv_weight.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"conv_weight has {conv_weight.dim()} axes; pass [channels, taps], which is a "
            "Conv1d's weight[:, 0]"
        )
    channels, taps = conv_weight.shape
    if out is None:
        out = x.new_empty(x.shape)
    run(
        describe("short_conv", dtype=x.dtype, channels=channels, taps=taps, activation=activation),
        x=x,
        out=out,
        conv_weight=conv_weight,
        conv_bias=conv_bias,
        conv_state=conv_state,
        q_starts=q_starts,
        state_slots=state_slots,
        has_state=has_state,
    )
    if torch.is_grad_enabled():
        return refuse_gradients(out, x, conv_weight, conv_bias)
    return out


def mamba(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    skip: Tensor | None = None,
    q_starts: Tensor | None = None,
    state_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    out: Tensor | None = None,
    dt_min: float = 0.0,
    dt_max: float = 0.0,
    max_q_len: int = 0,
    norm_weight: Tensor | None = None,
    norm_groups: int | None = None,
    norm_eps: float = 1e-5,
) -> Tensor:
    """The selective scan, which updates `state`. Returns `out`.

    The tensors are those of `kiln_mamba_args`. A `state` of three axes is Mamba-1's, and one of
    four is Mamba-2's. With `norm_weight`, `norm_groups` defaults to the groups of `b` and `c`.
    """
    shape = state.shape
    if len(shape) not in (3, 4) or b.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"state and b have {len(shape)} and {b.dim()} axes; pass state as [slots, channels, "
            "state_dim] or [slots, heads, head_dim, state_dim], and b as [tokens, groups * "
            "state_dim]"
        )
    if len(shape) == 3:
        sizes = {"channels": shape[1]}
    else:
        groups = max(b.shape[1] // max(shape[3], 1), 1)
        sizes = {"heads": shape[1], "head_dim": shape[2], "groups": groups}
        if norm_weight is not None and norm_groups is None:
            norm_groups = groups
    descriptor = describe(
        "mamba",
        version=len(shape) - 2,
        dtype=x.dtype,
        state_dim=shape[-1],
        state_dtype="fp32" if state.dtype == torch.float32 else state.dtype,
        gate=z is not None,
        norm_groups=norm_groups,
        **sizes,
    )
    if out is None:
        out = x.new_empty(x.shape)
    run(
        descriptor,
        x=x,
        out=out,
        dt=dt,
        b=b,
        c=c,
        z=z,
        a=a,
        dt_bias=dt_bias,
        skip=skip,
        state=state,
        q_starts=q_starts,
        state_slots=state_slots,
        has_state=has_state,
        dt_min=dt_min,
        dt_max=dt_max,
        max_q_len=max_q_len,
        norm_eps=norm_eps,
        norm_weight=norm_weight,
    )
    if torch.is_grad_enabled():
        return refuse_gradients(out, x, dt, a, b, c, z, dt_bias, skip, norm_weight)
    return out

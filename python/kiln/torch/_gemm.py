"""Dense projections whose rows' bits do not depend on the batch."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.torch._autograd import refuse_gradients
from kiln.torch._dispatch import describe, run

_GATED = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")


def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "none",
    residual: Tensor | None = None,
    weight_scales: Tensor | None = None,
    x_scales: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **fields: Any,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual. Returns `out`.

    The tensors are those of `kiln_gemm_args`. `out_dtype` defaults to that of `out` or `residual`,
    else to that of `x`, or for an FP8 `x` to that of `bias` or bfloat16. `fields` are further
    descriptor fields, such as `gate_up_layout` or `split_k`.
    """
    _check_axes(x, weight)
    given = out if out is not None else residual
    if out_dtype is None and given is not None:
        out_dtype = given.dtype
    dtype = _element_dtype(x, bias, out_dtype)
    gated = _is_gated_constant if torch.compiler.is_compiling() else _is_gated_cached
    outputs = weight.shape[0] // (2 if gated(activation) else 1)
    descriptor = _describe(
        x,
        weight,
        bias,
        dtype=dtype,
        outputs=outputs,
        out_dtype="fp32" if out_dtype == torch.float32 else out_dtype,
        activation=activation,
        residual=residual is not None,
        **fields,
    )
    if out is None:
        out = x.new_empty((x.shape[0], outputs), dtype=out_dtype or dtype)
    run(
        descriptor,
        x=x,
        out=out,
        weight=weight,
        weight_scales=weight_scales,
        x_scales=x_scales,
        bias=bias,
        residual=residual,
    )
    if torch.is_grad_enabled():
        return refuse_gradients(out, x, weight, bias, residual)
    return out


def gemm_with_router(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    router_outputs: int,
    weight_scales: Tensor | None = None,
    x_scales: Tensor | None = None,
    **fields: Any,
) -> tuple[Tensor, Tensor]:
    """A projection and a router in one pass over `x`. Returns the first, and float32 logits.

    The router's are the last `router_outputs` rows of `weight`. The rest is as for `gemm`.
    """
    _check_axes(x, weight)
    dtype = _element_dtype(x, bias, None)
    outputs = weight.shape[0] - router_outputs
    if router_outputs <= 0 or outputs <= 0:
        raise kiln.InvalidArgumentError(
            f"router_outputs is {router_outputs}; give some of weight's {weight.shape[0]} rows, "
            "or for none or all of them call gemm, which takes out_dtype=torch.float32"
        )
    descriptor = _describe(
        x, weight, bias, dtype=dtype, outputs=outputs, router_outputs=router_outputs, **fields
    )
    out = x.new_empty((x.shape[0], outputs), dtype=dtype)
    logits = x.new_empty((x.shape[0], router_outputs), dtype=torch.float32)
    run(
        descriptor,
        x=x,
        out=out,
        weight=weight,
        weight_scales=weight_scales,
        x_scales=x_scales,
        bias=bias,
        router_logits=logits,
    )
    if torch.is_grad_enabled():
        return refuse_gradients(out, x, weight, bias), refuse_gradients(logits, x, weight, bias)
    return out, logits


def _check_axes(x: Tensor, weight: Tensor) -> None:
    if x.dim() != 2 or weight.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"x and weight have {x.dim()} and {weight.dim()} axes; pass them as [tokens, inputs] "
            "and [outputs, inputs]"
        )


def _element_dtype(x: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if x.dtype.itemsize > 1:
        return x.dtype
    if out_dtype is not None and out_dtype.itemsize == 2:
        return out_dtype
    return torch.bfloat16 if bias is None else bias.dtype


def _describe(x: Tensor, weight: Tensor, bias: Tensor | None, **fields: Any) -> str:
    return describe(
        "gemm",
        inputs=weight.shape[1],
        weights="fp8_block128" if weight.dtype == torch.float8_e4m3fn else None,
        x_dtype=x.dtype,
        bias=bias is not None,
        **fields,
    )


def _is_gated(activation: str) -> bool:
    return activation in _GATED or re.search(r"\bup\b", activation) is not None


_is_gated_cached = functools.cache(_is_gated)
_is_gated_constant = torch.compiler.assume_constant_result(_is_gated)

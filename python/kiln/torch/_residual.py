"""What stands between two sublayers in place of the residual sum."""

from typing import Any

import torch
from torch import Tensor

import kiln
from kiln.torch._autograd import refuse_gradients
from kiln.torch._dispatch import describe, run

_STREAMS = ("tokens", "streams", "hidden")


def _shape(tensor: Tensor, name: str, axes: tuple[str, ...]) -> torch.Size:
    if tensor.dim() != len(axes):
        raise kiln.InvalidArgumentError(
            f"{name} has {tensor.dim()} axes; pass it as [{', '.join(axes)}]"
        )
    return tensor.shape


def _without_gradients(result: Tensor, *sources: Tensor | None) -> Tensor:
    return refuse_gradients(result, *sources) if torch.is_grad_enabled() else result


def _describe_streams(op: str, streams: Tensor, **fields: Any) -> str:
    _, count, hidden = _shape(streams, "streams", _STREAMS)
    return describe(op, dtype=streams.dtype, hidden=hidden, streams=count, **fields)


def _new_row(streams: Tensor) -> Tensor:
    return streams.new_empty((streams.shape[0], streams.shape[2]))


def attn_res(
    prefix: Tensor,
    y: Tensor | None,
    query: Tensor,
    *,
    blocks: Tensor | None = None,
    summary: Tensor | None = None,
    summary_lse: Tensor | None = None,
    norm_weight: Tensor | None = None,
    restart: bool = False,
    out: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """Adds `y` to `prefix`, and returns its softmax average with the stored blocks.

    The tensors are those of `kiln_attn_res_args`. `fields` are further descriptor fields.
    """
    shape = _shape(prefix, "prefix", ("tokens", "hidden"))
    if out is None:
        out = prefix.new_empty(shape)
    run(
        describe("attn_res", dtype=prefix.dtype, hidden=shape[1], **fields),
        prefix=prefix,
        y=y,
        blocks=blocks,
        summary=summary,
        summary_lse=summary_lse,
        query=query,
        norm_weight=norm_weight,
        out=out,
        restart=1 if restart else 0,
    )
    return _without_gradients(out, prefix, y, query, blocks, summary, summary_lse, norm_weight)


def attn_res_summary(blocks: Tensor, queries: Tensor, **fields: Any) -> tuple[Tensor, Tensor]:
    """Each query's average of the stored blocks, and its LSE, as `attn_res` takes both.

    The tensors are those of `kiln_attn_res_summary_args`. `fields` are further descriptor fields,
    such as `max_blocks`.
    """
    tokens, _, hidden = _shape(blocks, "blocks", ("tokens", "blocks", "hidden"))
    count, _ = _shape(queries, "queries", ("queries", "hidden"))
    summaries = blocks.new_empty((tokens, count, hidden))
    lse = blocks.new_empty((tokens, count), dtype=torch.float32)
    run(
        describe("attn_res_summary", dtype=blocks.dtype, hidden=hidden, **fields),
        blocks=blocks,
        queries=queries,
        summaries=summaries,
        lse=lse,
    )
    return _without_gradients(summaries, blocks, queries), _without_gradients(lse, blocks, queries)


def mhc(
    streams: Tensor,
    y: Tensor | None,
    post: Tensor | None,
    comb: Tensor | None,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    pre: Tensor | None = None,
    norm_weight: Tensor | None = None,
    out: Tensor | None = None,
    out_fp8: Tensor | None = None,
    out_scales: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """Folds `y` into `streams`, replaces the coefficients, and returns the streams' mix.

    The tensors are those of `kiln_mhc_args`. `fields` are further descriptor fields, such as
    `single_pass` or `fp8_scales`.
    """
    descriptor = _describe_streams("mhc", streams, **fields)
    if out is None:
        out = _new_row(streams)
    run(
        descriptor,
        streams=streams,
        y=y,
        pre=pre,
        post=post,
        comb=comb,
        weight=weight,
        scale=scale,
        bias=bias,
        norm_weight=norm_weight,
        out=out,
        out_fp8=out_fp8,
        out_scales=out_scales,
    )
    return _without_gradients(out, streams, y, pre, post, comb, weight, scale, bias, norm_weight)


def mhc_update(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor, **fields: Any) -> Tensor:
    """Only folds `y` into `streams`, which it returns. `fields` are those of `mhc`."""
    run(_describe_streams("mhc", streams, **fields), streams=streams, y=y, post=post, comb=comb)
    return _without_gradients(streams, y, post, comb)


def hyper_connection(
    streams: Tensor,
    y: Tensor | None,
    inject: Tensor | None,
    norm_weight: Tensor,
    down_weight: Tensor,
    up_weight: Tensor,
    inject_weight: Tensor | None = None,
    *,
    out: Tensor | None = None,
    **fields: Any,
) -> Tensor:
    """Combines `y` into `streams`, replaces `inject`, and returns the streams' Mix.

    The tensors are those of `kiln_hyper_connection_args`. `fields` are further descriptor fields.
    """
    rank, _ = _shape(down_weight, "down_weight", ("rank", "streams * hidden"))
    descriptor = _describe_streams("hyper_connection", streams, rank=rank, **fields)
    if out is None:
        out = _new_row(streams)
    run(
        descriptor,
        streams=streams,
        y=y,
        inject=inject,
        out=out,
        norm_weight=norm_weight,
        down_weight=down_weight,
        up_weight=up_weight,
        inject_weight=inject_weight,
    )
    weights = (norm_weight, down_weight, up_weight, inject_weight)
    return _without_gradients(out, streams, y, inject, *weights)


def hyper_combine(
    streams: Tensor, y: Tensor, inject: Tensor, *, rank: int, **fields: Any
) -> Tensor:
    """Only combines `y` into `streams`, which it returns. `rank` and `fields` are those of Mix."""
    descriptor = _describe_streams("hyper_connection", streams, rank=rank, **fields)
    run(descriptor, streams=streams, y=y, inject=inject)
    return _without_gradients(streams, y, inject)

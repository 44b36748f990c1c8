"""What kiln/gemm.h says gemm writes."""

import torch

from simulation.moe import activate

BLOCK = 128


def _widen(values, scales, row_block):
    if scales is None:
        return values.float()
    rows, columns = (torch.arange(size) for size in values.shape)
    return values.float() * scales[rows[:, None] // row_block, columns // BLOCK]


def gemm(
    descriptor,
    *,
    x,
    out,
    weight,
    weight_scales=None,
    x_scales=None,
    bias=None,
    residual=None,
    router_logits=None,
):
    """A 16-bit `x` is not rounded to FP8."""
    outputs = descriptor["outputs"]
    if weight_scales is not None:
        halves = 2 if router_logits is None and len(weight) > outputs else 1
        pairs = zip(weight.chunk(halves), weight_scales.chunk(halves), strict=True)
        weight = torch.cat([_widen(half, scales, BLOCK) for half, scales in pairs])
    # In float64, so that rounding hides the order in which the CPU sums.
    projected = (_widen(x, x_scales, 1).double() @ weight.double().T).float()
    if bias is not None:
        projected += bias
    if router_logits is not None:
        router_logits.copy_(projected[:, outputs:])
        projected = projected[:, :outputs]
    if descriptor.get("activation", "none") != "none":
        projected = activate(descriptor, projected, outputs)
    result = projected.to(out.dtype)
    out.copy_(result if residual is None else result + residual)

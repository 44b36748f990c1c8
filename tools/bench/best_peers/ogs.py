"""Triton's `routing` and `matmul_ogs`, which bring every step of the layer."""

# Triton reads a kernel's annotations itself.
# mypy: allow-untyped-defs

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from moe_task import Layer, Weights
from peer import Run
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.routing import routing
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

from best_peers import Builders

Operand = tuple[Any, Any]  # weights and their PrecisionConfig

CONSTRAINTS = {"default": {}, "no split-K": {"split_k": 1}}


@triton.jit
def swiglu(pairs):
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


def interleaved(weights: Weights) -> Weights:
    """Each gate row beside its up row, where a fused activation finds them."""

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    return Weights(rows(weights.values), None if weights.scales is None else rows(weights.scales))


def operand(weights: Weights) -> Operand:
    if weights.scales is None:
        return weights.values.mT, PrecisionConfig()
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    values = convert_layout(wrap_torch_tensor(weights.values.mT, dtype=FP4), kind, **options)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scales = convert_layout(wrap_torch_tensor(weights.scales.mT), kind, **options)
    return values, PrecisionConfig(weight_scale=scales)


def build(layer: Layer, gate_up: Operand, down: Operand, constraints: dict[str, int]) -> Run:
    activation = FusedActivation(FnSpecs("plain_swiglu", swiglu, ()), (), 2)

    def run() -> torch.Tensor:
        opt_flags.reset_opt_flags_constraints()
        opt_flags.update_opt_flags_constraints(constraints)
        routes, gather, scatter = routing(layer.logits, layer.top_k, not layer.renormalize)
        activations = matmul_ogs(
            layer.x,
            gate_up[0],
            None,
            routes,
            gather_indx=gather,
            precision_config=gate_up[1],
            fused_activation=activation,
        )
        return matmul_ogs(
            activations,
            down[0],
            None,
            routes,
            scatter_indx=scatter,
            precision_config=down[1],
            gammas=routes.gate_scal,
        )

    return run


def builders(layer: Layer) -> Builders:
    if layer.fp8:
        return {}
    operands = operand(interleaved(layer.gate_up)), operand(layer.down)
    return {name: partial(build, layer, *operands, given) for name, given in CONSTRAINTS.items()}

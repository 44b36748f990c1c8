"""DeepGEMM's grouped GEMMs. Its buffers are sized from the known routing, which favours it."""

from functools import partial

import deep_gemm
import torch
from moe_kernels import combine, pack, route, scatter, swiglu
from moe_task import FP8_BLOCK, Layer, Weights
from peer import Run

from best_peers import Builders

MASKED_TOKENS = range(2, 1025)
MASKED_ALIGNMENT = 64

deep_gemm.set_pdl(True)


class Operand:
    """A GEMM's input, [groups, rows, width], with the column-major scales that it reads."""

    def __init__(self, layer: Layer, groups: int, rows: int, width: int) -> None:
        dtype = torch.float8_e4m3fn if layer.fp8 else layer.x.dtype
        self.values = torch.zeros(groups, rows, width, dtype=dtype, device="cuda")
        self.scales = None
        if layer.fp8:
            self.scales = torch.zeros(groups, width // FP8_BLOCK, rows, device="cuda").mT

    def new_out(self, weights: Weights) -> torch.Tensor:
        shape = (*self.values.shape[:2], weights.values.shape[1])
        return self.values.new_empty(shape, dtype=torch.bfloat16)


def masked_gemm(x: Operand, weights: Weights, counts: torch.Tensor, mean: int) -> torch.Tensor:
    out = x.new_out(weights)
    if x.scales is None:
        deep_gemm.m_grouped_bf16_gemm_nt_masked(x.values, weights.values, out, counts, mean)
    else:
        operands = (x.values, x.scales), (weights.values, weights.scales)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(*operands, out, counts, mean)
    return out


def contiguous_gemm(x: Operand, weights: Weights, experts: torch.Tensor) -> torch.Tensor:
    out = x.new_out(weights)[0]
    if x.scales is None:
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(x.values[0], weights.values, out, experts)
    else:
        operands = (x.values[0], x.scales[0]), (weights.values, weights.scales)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, experts)
    return out


def build(layer: Layer, masked: bool) -> Run:
    alignment = MASKED_ALIGNMENT if masked else deep_gemm.get_mk_alignment_for_contiguous_layout()
    loads = layer.route(layer.host_logits)[1].flatten().bincount()
    padded = (loads + alignment - 1) // alignment * alignment
    groups, size = (layer.experts, int(padded.max())) if masked else (1, int(padded.sum()))
    inputs = Operand(layer, groups, size, layer.hidden)
    activations = Operand(layer, groups, size, layer.intermediate)
    expert_of_row = torch.full((size,), -1, dtype=torch.int32, device="cuda")
    mean = -(-layer.tokens * layer.top_k // layer.experts)

    def run() -> torch.Tensor:
        capacity = size if masked else 0
        weights, ids, rows, counts = route(layer.logits, layer.top_k, layer.renormalize, capacity)
        if masked:
            gemm = partial(masked_gemm, counts=counts, mean=mean)
        else:
            pack(ids, rows, counts, expert_of_row, alignment)
            gemm = partial(contiguous_gemm, experts=expert_of_row)
        scatter(layer.x, inputs.values, rows, inputs.scales)
        swiglu(gemm(inputs, layer.gate_up), activations.values, rows, activations.scales)
        return combine(gemm(activations, layer.down), weights, rows)

    return run


def builders(layer: Layer) -> Builders:
    if layer.mxfp4 or layer.x.dtype != torch.bfloat16:
        return {}
    masked = layer.tokens in MASKED_TOKENS
    return {"masked" if masked else "contiguous": partial(build, layer, masked)}

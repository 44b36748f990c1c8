"""vLLM's routing, sorting and Triton GEMMs. Its functional layer fuses less between them."""

import json
from functools import partial
from importlib.resources import files
from typing import Any

import torch
import triton.language as tl
from moe_kernels import combine, scatter, swiglu
from moe_task import FP8_BLOCK, Layer, Weights
from peer import Run
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_default_config,
    invoke_fused_moe_triton_kernel,
)
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

from best_peers import Builders

Tile = dict[str, Any]

TABLES = files("vllm") / "model_executor/layers/fused_moe/configs"
CARDS = ("H100_80GB_HBM3", "H200")
SORTED_ROWS_PER_EXPERT = 32
# Beats the tables on some layers whose experts have few tokens each.
NARROW_TILE = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 128,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 5,
}


def block_shape(layer: Layer) -> list[int] | None:
    return [FP8_BLOCK, FP8_BLOCK] if layer.fp8 else None


def tiles(layer: Layer) -> dict[str, Tile]:
    shape = (layer.tokens, layer.experts, layer.intermediate, layer.hidden, layer.top_k)
    dtype = "fp8_w8a8" if layer.fp8 else None
    found = {"default": get_default_config(*shape, dtype, block_shape(layer))}
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if layer.fp8 else ""
    for card in CARDS:
        name = f"E={layer.experts},N={layer.intermediate},device_name=NVIDIA_{card}{suffix}.json"
        if (TABLES / name).is_file():
            table = json.loads((TABLES / name).read_text())
            nearest = min(filter(str.isdigit, table), key=lambda key: abs(int(key) - layer.tokens))
            found[f"{card} table"] = table[nearest]
    if layer.tokens * layer.top_k <= NARROW_TILE["BLOCK_SIZE_M"] * layer.experts:
        found["narrow"] = NARROW_TILE
    return found


def input_buffers(layer: Layer, rows: int, width: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not layer.fp8:
        return layer.x.new_empty(rows, width), None
    values = layer.x.new_empty((rows, width), dtype=torch.float8_e4m3fn)
    return values, layer.logits.new_empty(1, rows, width // FP8_BLOCK)


def build(layer: Layer, tile: Tile, sorted_rows: bool) -> Run:
    """With `sorted_rows`, activations are kept in the experts' order, so that TMA can load them."""
    slots, block = layer.tokens * layer.top_k, tile["BLOCK_SIZE_M"]
    padded_slots = torch.full((1,), slots * block, dtype=torch.int32, device="cuda")

    def run() -> torch.Tensor:
        weights, ids, _ = fused_topk(layer.x, layer.logits, layer.top_k, layer.renormalize)
        # As in vLLM, slots that seldom share an expert get a block each, and are not sorted.
        order: tuple[Any, ...] = (None, ids.view(-1), padded_slots)
        if sorted_rows or 4 * slots > layer.experts:
            order = moe_align_block_size(ids, block, layer.experts)

        def project(
            x: torch.Tensor,
            scales: torch.Tensor | None,
            matrices: Weights,
            shape: tuple[int, int],
            **options: Any,
        ) -> torch.Tensor:
            out = layer.x.new_empty(*shape, matrices.values.shape[1])
            invoke_fused_moe_triton_kernel(
                x,
                matrices.values,
                out,
                None if scales is None else scales[0],
                matrices.scales,
                None,
                *order,
                mul_routed_weight=False,
                config=tile,
                compute_type=tl.float16 if out.dtype == torch.float16 else tl.bfloat16,
                use_fp8_w8a8=layer.fp8,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=block_shape(layer),
                **options,
            )
            return out

        x, scales = layer.x, None
        if layer.fp8:
            x, scales = input_buffers(layer, layer.tokens, layer.hidden)
            scatter(layer.x, x, None, scales)
        count = len(order[0]) if sorted_rows else slots
        gate_up = project(
            x, scales, layer.gate_up, (count, 1), top_k=layer.top_k, C_is_sorted=sorted_rows
        )
        x, scales = input_buffers(layer, count, layer.intermediate)
        swiglu(gate_up, x, None, scales)
        products = project(x, scales, layer.down, (slots, 1), top_k=1, A_is_sorted=sorted_rows)
        return combine(products, weights)

    return run


def builders(layer: Layer) -> Builders:
    if layer.mxfp4:
        return {}
    settings: Builders = {}
    for name, tile in tiles(layer).items():
        settings[name] = partial(build, layer, tile, sorted_rows=False)
        if not layer.fp8:
            continue
        plain_loads = {**tile, "USE_TMA": False}
        settings[f"{name}, no TMA"] = partial(build, layer, plain_loads, sorted_rows=False)
        if layer.tokens * layer.top_k >= SORTED_ROWS_PER_EXPERT * layer.experts:
            settings[f"{name}, sorted"] = partial(build, layer, tile, sorted_rows=True)
    return settings

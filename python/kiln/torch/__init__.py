"""Kiln's operations on PyTorch tensors.

They run on the current stream, take their workspace from PyTorch's allocator, and work under
`torch.compile` and in CUDA graphs. Each descriptor is made ready once for each GPU, on first use.
"""

from kiln.torch._delta_rule import delta_rule
from kiln.torch._dispatch import describe, prepare, run
from kiln.torch._functions import append, attention, moe
from kiln.torch._gemm import gemm, gemm_with_router
from kiln.torch._mamba import mamba, short_conv
from kiln.torch._placement import Placement, placement
from kiln.torch._residual import (
    attn_res,
    attn_res_summary,
    hyper_combine,
    hyper_connection,
    mhc,
    mhc_update,
)
from kiln.torch._row_gather import ngram_gather, row_gather
from kiln.torch._sparse import index_scores, top_k

__all__ = [
    "Placement",
    "append",
    "attention",
    "attn_res",
    "attn_res_summary",
    "delta_rule",
    "describe",
    "gemm",
    "gemm_with_router",
    "hyper_combine",
    "hyper_connection",
    "index_scores",
    "mamba",
    "mhc",
    "mhc_update",
    "moe",
    "ngram_gather",
    "placement",
    "prepare",
    "row_gather",
    "run",
    "short_conv",
    "top_k",
]

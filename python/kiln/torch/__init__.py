"""Kiln's operations on PyTorch tensors.

They run on the current stream, take their workspace from PyTorch's allocator, and work under
`torch.compile` and in CUDA graphs. Each descriptor is made ready once for each GPU, on first use.
"""

from kiln.torch._delta_rule import delta_rule
from kiln.torch._dispatch import describe, prepare, run
from kiln.torch._functions import append, attention, moe
from kiln.torch._gemm import gemm, gemm_with_router
from kiln.torch._mamba import mamba, short_conv
from kiln.torch._sparse import index_scores, top_k

__all__ = [
    "append",
    "attention",
    "delta_rule",
    "describe",
    "gemm",
    "gemm_with_router",
    "index_scores",
    "mamba",
    "moe",
    "prepare",
    "run",
    "short_conv",
    "top_k",
]

#!/usr/bin/env python3
"""Times top-k beside torch.topk, and whole sparse layers beside Kiln's dense attention.

It needs the Python package. Inputs are random, so neighbouring tokens choose unrelated keys.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timing import Launch, median_us
from torch import Tensor

import kiln.torch

PAGE_SIZE = 64
# Rows, columns and k.
TOP_K_SIZES = [
    (1, 131072, 2048),
    (16, 131072, 2048),
    (128, 131072, 2048),
    (4096, 131072, 2048),
    (16, 32768, 513),
    (4096, 32768, 513),
    (64, 1024, 16),
    (131072, 1024, 16),
]
# Requests, and the queries and keys of each. The third is the average chunk of a 128k prompt.
# Decodes come first, since short kernels run slower right after a long prompt.
BATCHES = {
    "decode-1x128k": (1, 1, 131072),
    "decode-16x128k": (16, 1, 131072),
    "4k-of-66k": (1, 4096, 67584),
    "4k-of-128k": (1, 4096, 131072),
}


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


class Batch:
    def __init__(self, requests: int, q_len: int, kv_len: int) -> None:
        self.q_len, self.kv_len = q_len, kv_len
        self.tokens = requests * q_len
        self.pages = requests * kv_len // PAGE_SIZE
        self.table: dict[str, Any] = {
            "q_starts": q_len * torch.arange(requests + 1, device="cuda").int(),
            "block_table": torch.randperm(self.pages, device="cuda").int().view(requests, -1),
        }
        self.paged = self.table | {"kv_lens": torch.full((requests,), kv_len, device="cuda").int()}


@dataclass
class Layer:
    index: Callable[[], tuple[Tensor, Tensor]]
    select: Callable[[Tensor, Tensor], Tensor]
    attend: Callable[[Tensor], None]
    dense: Launch


def operation(op: str, /, tensors: dict[str, Any], **fields: Any) -> Callable[..., None]:
    return partial(kiln.torch.run, kiln.torch.describe(op, **fields), **tensors)


def deepseek(batch: Batch) -> Layer:
    fp8 = torch.float8_e4m3fn
    index = partial(
        kiln.torch.index_scores,
        normal(batch.tokens, 64, 128, dtype=fp8),
        normal(batch.pages, PAGE_SIZE, 128, dtype=fp8),
        weights=normal(batch.tokens, 64, dtype=torch.float32),
        k_scale=torch.ones(batch.pages, PAGE_SIZE, device="cuda"),
        **batch.paged,
    )
    q, cache = normal(batch.tokens, 128, 576), normal(batch.pages, PAGE_SIZE, 576)
    tensors = {
        "q_latent": q[..., :512],
        "q_rope": q[..., 512:],
        "kv_latent": cache[..., :512],
        "kv_rope": cache[..., 512:],
        "out": normal(batch.tokens, 128, 512),
        "scale": 192**-0.5,
    }
    sparse = operation("mla", tensors, q_heads=128, top_k=2048, page_size=PAGE_SIZE)
    dense: Launch = operation("mla", tensors | batch.paged, q_heads=128, page_size=PAGE_SIZE)
    if batch.q_len > 1:
        # Dense prompts are quicker on expanded keys and values. Expanding them is not counted.
        dense = partial(
            kiln.torch.attention,
            normal(batch.tokens, 128, 192),
            normal(batch.kv_len, 128, 192),
            normal(batch.kv_len, 128, 128),
            batch.table["q_starts"],
            kv_starts=torch.tensor([0, batch.kv_len], device="cuda").int(),
        )
    select = partial(kiln.torch.top_k, k=2048, page_size=PAGE_SIZE, **batch.table)
    return Layer(index, select, lambda slots: sparse(indices=slots[:, 0]), dense)


def grouped(
    batch: Batch, q_heads: int, kv_heads: int, dim: int, sparse_block: int, top_k: int
) -> tuple[Callable[[Tensor], None], Launch]:
    """Sparse and dense attention over one set of tensors."""
    tensors = {name: normal(batch.tokens, q_heads, dim) for name in ("q", "out")}
    tensors |= {name: normal(batch.pages, PAGE_SIZE, kv_heads, dim) for name in ("k", "v")}
    sizes = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": dim, "page_size": PAGE_SIZE}
    make = partial(operation, tensors=tensors | batch.paged, **sizes)
    sparse = make("attention", sparse_block=sparse_block)
    if batch.q_len > 1:
        sparse = make("sparse_prefill", sparse_block=sparse_block, top_k=top_k)
    return lambda blocks: sparse(selected_blocks=blocks.expand(-1, kv_heads, -1)), make("attention")


def qwen(batch: Batch) -> Layer:
    q, k = normal(batch.tokens, 4, 128), normal(batch.pages, PAGE_SIZE // 4, 128)
    return Layer(
        partial(kiln.torch.index_scores, q, k, key_tokens=4, open_block=True, **batch.paged),
        partial(kiln.torch.top_k, k=513),
        *grouped(batch, 24, 2, 256, sparse_block=4, top_k=513),
    )


def minimax(batch: Batch) -> Layer:
    q, k = normal(batch.tokens, 4, 128), normal(batch.pages, PAGE_SIZE, 128)
    return Layer(
        partial(kiln.torch.index_scores, q, k, sparse_block=128, local_blocks=1, **batch.paged),
        partial(kiln.torch.top_k, k=16),
        *grouped(batch, 64, 4, 128, sparse_block=128, top_k=16),
    )


def top_k_cells(rows: int, columns: int, k: int) -> list[float]:
    scores = torch.randn(rows, 1, columns, device="cuda")
    chosen = scores.gather(2, kiln.torch.top_k(scores, k=k).long())
    if not torch.equal(chosen.sort(descending=True).values, scores.topk(k).values):
        raise ValueError("Kiln and PyTorch chose different scores")
    us = median_us(lambda: kiln.torch.top_k(scores, k=k))
    torch_us = median_us(lambda: scores.topk(k, sorted=False))
    return [us, torch_us, torch_us / us]


def layer_cells(make: Callable[[Batch], Layer], sizes: tuple[int, int, int]) -> list[float]:
    layer = make(Batch(*sizes))
    scores = layer.index()
    chosen = layer.select(*scores)
    parts = [layer.index, lambda: layer.select(*scores), lambda: layer.attend(chosen)]
    us = median_us(lambda: layer.attend(layer.select(*layer.index())))
    parts_us = [median_us(part) for part in parts]
    dense_us = median_us(layer.dense)
    return [*parts_us, us, dense_us, dense_us / us]


Rows = Iterator[tuple[str, Callable[[], list[float]]]]


def top_k_rows() -> Rows:
    for rows, columns, k in TOP_K_SIZES:
        yield f"top-{k}-{rows}x{columns}", partial(top_k_cells, rows, columns, k)


def layer_rows() -> Rows:
    for name, sizes in BATCHES.items():
        for model in (deepseek, qwen, minimax):
            yield f"{model.__name__}-{name}", partial(layer_cells, model, sizes)


def print_table(columns: list[str], rows: Rows, pattern: str) -> None:
    print(f"\n| Workload | {' | '.join(columns)} | Speed-up |\n|---{'|--:' * (len(columns) + 1)}|")
    for name, measure in rows:
        if re.search(pattern, name):
            *times, ratio = measure()
            cells = [f"{us:.{1 if us < 100 else 0}f}" for us in times]
            print(f"| {name} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="only rows whose name matches this regex")
    pattern = parser.parse_args().filter
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Times in µs.")
    print_table(["Kiln", "`torch.topk`"], top_k_rows(), pattern)
    print_table(["Indexer", "Top-k", "Attention", "All three", "Dense"], layer_rows(), pattern)


if __name__ == "__main__":
    main()

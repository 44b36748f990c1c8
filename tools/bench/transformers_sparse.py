#!/usr/bin/env python3
"""Times transformers' indexers beside Kiln's, and its ends of DeepSeek-V4's attention.

It needs the Python package. Qwen's indexer is left out, since it loops over tokens on the host.
"""

from functools import partial
from typing import Any

import torch
from sparse import PAGE_SIZE, Batch, normal, print_table
from timing import Launch, median_us
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as minimax

import kiln.torch

# transformers holds a score for each head, query and key, so the prompt is short.
PROMPT = 4096
# Its indexers include their projections, which at this width take little of the time.
HIDDEN = 64
# Tokens and heads, of the rows that workloads.json has under "ends".
END_SIZES = [(4096, 64), (2048, 128), (4, 64), (64, 64), (64, 128), (64, 16)]


def selection_cells(theirs: Launch, heads: int, k: int, **fields: Any) -> list[float]:
    batch = Batch(1, PROMPT, PROMPT)
    q, keys = normal(PROMPT, heads, 128), normal(batch.pages, PAGE_SIZE, 128)
    index = partial(kiln.torch.index_scores, q, keys, **batch.paged, **fields)
    us, their_us = median_us(lambda: kiln.torch.top_k(*index(), k=k)), median_us(theirs)
    return [us, their_us, their_us / us]


def deepseek_cells() -> list[float]:
    config = deepseek.DeepseekV32Config(hidden_size=HIDDEN, q_lora_rank=HIDDEN)
    indexer = deepseek.DeepseekV32Indexer(config, 0).to("cuda", torch.bfloat16)
    x, angles = normal(1, PROMPT, HIDDEN), normal(1, PROMPT, 64)
    causal = torch.ones(1, PROMPT, PROMPT, dtype=torch.bool, device="cuda").tril()
    theirs = partial(indexer, x, x, (angles.cos(), angles.sin()), causal, None)
    return selection_cells(theirs, config.index_n_heads, config.index_topk)


def minimax_cells() -> list[float]:
    config = minimax.MiniMaxM3VLTextConfig(hidden_size=HIDDEN)
    indexer = minimax.MiniMaxM3VLIndexer(config, 0).to("cuda", torch.bfloat16)
    x, angles = normal(1, PROMPT, HIDDEN), normal(1, PROMPT, 64)
    positions = torch.arange(PROMPT, device="cuda")[None]
    return selection_cells(
        partial(indexer, x, (angles.cos(), angles.sin()), None, positions),
        config.index_n_heads,
        config.index_topk_blocks,
        sparse_block=config.index_block_size,
        local_blocks=config.index_local_blocks,
    )


def ends_us(tokens: int, heads: int) -> float:
    """The norm and both rotations. transformers has no cast."""
    q, out = (normal(1, tokens, heads, 512).transpose(1, 2) for _ in range(2))
    angles = normal(1, tokens, 32)
    cos, sin, norm = angles.cos(), angles.sin(), v4.DeepseekV4UnweightedRMSNorm()
    rotate = v4.apply_rotary_pos_emb
    return median_us(lambda: (rotate(norm(q), cos, sin), rotate(out, cos, -sin)))


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Times in µs.")
    rows = {"deepseek-selection-4k": deepseek_cells, "minimax-selection-4k": minimax_cells}
    print_table(["Kiln", "transformers"], iter(rows.items()), "")
    print("\n| Tokens | Heads | transformers' ends |\n|--:|--:|--:|")
    for tokens, heads in END_SIZES:
        print(f"| {tokens} | {heads} | {ends_us(tokens, heads):.1f} |", flush=True)


if __name__ == "__main__":
    main()

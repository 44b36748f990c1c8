#!/usr/bin/env python3
"""Prints the host time of one decode call from Python, in microseconds, for each way to make it."""

import time
from collections.abc import Callable
from typing import Any

import torch

import kiln.torch
from kiln.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

# Few enough that the stream's queue never fills, which would make the host wait for the GPU.
CALLS = 200
ROUNDS = 100
# Entering a compiled function has a cost of its own, which a model's layers share.
LAYERS = 50


def least_us(call: Callable[[], object], runs: int, drain: Callable[[], None]) -> float:
    """For each of the `runs` that one `call` makes."""
    times = []
    for _ in range(ROUNDS):
        drain()
        start = time.perf_counter()
        for _ in range(CALLS // runs):
            call()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / CALLS


@torch.inference_mode()
def main(device: str = "cuda", drain: Callable[[], None] = torch.cuda.synchronize) -> None:
    with torch.device(device):
        q = torch.zeros(8, 32, 128, dtype=torch.bfloat16)
        cache = torch.zeros(8, 16, 8, 128, dtype=torch.bfloat16)
        starts = torch.arange(9, dtype=torch.int32)
    lens, table, out = starts[1:], starts[:8, None], torch.empty_like(q)
    new, slots = q[:, :8], 16 * starts[:8]
    tensors: dict[str, Any] = {"q": q, "k": cache, "v": cache, "q_starts": starts}
    tensors |= {"kv_lens": lens, "block_table": table}
    # Compiled code would copy arguments that share memory.
    with_out: dict[str, Any] = {name: tensor.clone() for name, tensor in tensors.items()} | {
        "out": out
    }
    descriptor = kiln.torch.describe(
        "attention", q_heads=32, kv_heads=8, head_dim=128, page_size=16
    )
    op = kiln.torch.prepare(descriptor, q.device)
    custom_op = torch.ops.kiln.attention.default
    library = torch.library.Library("idle", "DEF")
    library.define(str(custom_op._schema).removeprefix("kiln::"))
    library.impl("attention", lambda *_: None, "CompositeExplicitAutograd")
    idle_op = torch.ops.idle.attention.default
    positional = (descriptor, q, cache, cache, out, None, starts, lens, None, table)
    queries = q[:, None]

    @torch.compile(fullgraph=True)
    def layers() -> None:
        for _ in range(LAYERS):
            kiln.torch.run(descriptor, **with_out)

    def report(name: str, call: Callable[[], object], runs: int = 1) -> None:
        print(f"{least_us(call, runs, drain):5.1f}  {name}", flush=True)

    report("kiln.Op.run", lambda: op.run(**with_out))
    report("kiln.torch.run", lambda: kiln.torch.run(descriptor, **with_out))
    report("kiln.torch.attention, given out", lambda: kiln.torch.attention(**with_out))
    report("kiln.torch.append", lambda: kiln.torch.append(new, new, cache, cache, slots))
    report(f"each of {LAYERS} calls under torch.compile", layers, LAYERS)
    report("kiln.torch.attention, allocating out", lambda: kiln.torch.attention(**tensors))
    report("torch.ops.kiln.attention", lambda: custom_op(*positional))
    report(
        "flash_attn_varlen_func",
        lambda: flash_attn_varlen_func(
            q, cache, cache, starts, None, 1, 8, causal=True, block_table=table, seqused_k=lens
        ),
    )
    report(
        "flash_attn_with_kvcache",
        lambda: flash_attn_with_kvcache(
            queries, cache, cache, cache_seqlens=lens, block_table=table
        ),
    )
    report("for scale: a custom op that does nothing", lambda: idle_op(*positional))
    report("for scale: torch.add, given out", lambda: torch.add(q, q, out=out))
    report("for scale: torch.add, allocating out", lambda: torch.add(q, q))


if __name__ == "__main__":
    main()

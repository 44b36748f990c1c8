#!/usr/bin/env python3
"""Prints the host time of one decode call from Python, in microseconds, for each way to make it."""

import time
from collections.abc import Callable
from typing import Any

import torch

import kiln.torch

# Few enough that the stream's queue never fills, which would make the host wait for the GPU.
CALLS = 200
ROUNDS = 100


def least_us(call: Callable[[], object], drain: Callable[[], None]) -> float:
    times = []
    for _ in range(ROUNDS):
        drain()
        start = time.perf_counter()
        for _ in range(CALLS):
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
    tensors: dict[str, Any] = {"q": q, "k": cache, "v": cache, "out": out, "q_starts": starts}
    tensors |= {"kv_lens": lens, "block_table": table}
    descriptor = kiln.torch.describe(
        "attention", q_heads=32, kv_heads=8, head_dim=128, page_size=16
    )
    op = kiln.torch.prepare(descriptor, q.device)
    custom_op = torch.ops.kiln.attention.default
    library = torch.library.Library("idle", "DEF")
    library.define(str(custom_op._schema).removeprefix("kiln::"))
    library.impl("attention", lambda *_: None, "CompositeExplicitAutograd")
    idle_op = torch.ops.idle.attention.default
    calls: dict[str, Callable[[], object]] = {
        "kiln.Op.run": lambda: op.run(**tensors),
        "kiln.torch.run": lambda: kiln.torch.run(descriptor, **tensors),
        "kiln.torch.attention, given out": lambda: kiln.torch.attention(**tensors),
        "the custom op, as compiled code calls it": lambda: custom_op(
            descriptor, q, cache, cache, out, None, starts, lens, None, table
        ),
        "for scale: a custom op that does nothing": lambda: idle_op(
            descriptor, q, cache, cache, out, None, starts, lens, None, table
        ),
        "for scale: torch.add": lambda: torch.add(q, q, out=out),
    }
    for name, call in calls.items():
        print(f"{least_us(call, drain):5.1f}  {name}")


if __name__ == "__main__":
    main()

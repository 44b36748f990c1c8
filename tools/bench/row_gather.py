#!/usr/bin/env python3
"""Times the gather from pinned memory beside other ways to move its rows, as a Markdown table.

Every timed run reads other rows, so that no cache or TLB of the host or the GPU knows them.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from kiln_program import FOLDER
from peer import Row
from timing import TIMED_REPLAYS, WARM_UP_REPLAYS, median_us
from torch import Tensor

import kiln.torch

VOCABULARY = 248320
SCALE_BLOCK = 32


def view_on_gpu(pinned: Tensor) -> Tensor:
    interface = {"shape": pinned.shape, "typestr": "|u1", "data": (pinned.data_ptr(), False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


class Case:
    """The peers are given their indices, and leave FP8 as it is. Kiln hashes and converts too."""

    def __init__(self, row: Row, memory: Tensor) -> None:
        self.row, self.lookups = row, row["tokens"] * row["heads"]
        self.is_fp8 = "table_dtype" in row
        dim = row["head_dim"]
        widths = [dim, dim // SCALE_BLOCK] if self.is_fp8 else [2 * dim]
        self.rows = len(memory) // sum(widths) // 64 * 64
        parts = memory[: self.rows * sum(widths)].split([self.rows * width for width in widths])
        self.parts = [part.view(self.rows, -1) for part in parts]
        self.bytes = self.lookups * sum(widths)

    def kiln_us(self) -> float:
        tokens, heads, ngram = (self.row[name] for name in ("tokens", "heads", "ngram"))
        ids = torch.zeros(tokens, dtype=torch.int32, device="cuda")
        sizes = self.rows // heads - 1 - 2 * torch.arange(heads, device="cuda")
        multipliers = torch.randint(2**62 // VOCABULARY, (ngram,), device="cuda") * 2 + 1
        hashing = ids, multipliers, sizes, sizes.cumsum(0) - sizes
        requests = self.row["options"].get("requests")
        given: dict[str, Any] = {"history": ids.new_zeros(requests or tokens, ngram - 1)}
        if requests:
            given["q_starts"] = torch.linspace(0, tokens, requests + 1, device="cuda").int()
        if self.is_fp8:
            given["table_scale"] = self.parts[1].view(torch.float8_e8m0fnu)
        table = self.parts[0].view(torch.float8_e4m3fn if self.is_fp8 else torch.bfloat16)
        return median_us(
            lambda: kiln.torch.ngram_gather(table, *hashing, pad_token=0, **given),
            before=lambda: ids.random_(VOCABULARY),
        )

    def copy_us(self) -> float:
        source = self.parts[0].view(-1)[: self.bytes]
        target = torch.empty_like(source, device="cuda")
        return median_us(lambda: target.copy_(source, non_blocking=True))

    def index_select_us(self) -> float:
        views = [view_on_gpu(part).view(torch.int64) for part in self.parts]
        indices = torch.zeros(self.lookups, dtype=torch.int64, device="cuda")
        return median_us(
            lambda: [view.index_select(0, indices) for view in views],
            before=lambda: indices.random_(self.rows),
        )

    def cpu_gather_us(self) -> float:
        """By the host's clock, until the rows are on the GPU."""
        parts = [part.view(torch.int64) for part in self.parts]
        staged = [part.new_empty(self.lookups, part.shape[1]).pin_memory() for part in parts]
        targets = [torch.empty_like(each, device="cuda") for each in staged]

        def once() -> float:
            indices = torch.randint(self.rows, (self.lookups,))
            start = time.perf_counter()
            for part, stage, target in zip(parts, staged, targets, strict=True):
                target.copy_(torch.index_select(part, 0, indices, out=stage), non_blocking=True)
            torch.cuda.synchronize()
            return 1e6 * (time.perf_counter() - start)

        times = [once() for _ in range(WARM_UP_REPLAYS + TIMED_REPLAYS)]
        return statistics.median(times[WARM_UP_REPLAYS:])


COLUMNS: dict[str, Callable[[Case], float]] = {
    "Kiln": Case.kiln_us,
    "Pinned copy": Case.copy_us,
    "CPU gather and copy": Case.cpu_gather_us,
    "`index_select` on the GPU": Case.index_select_us,
}


def report(memory: Tensor) -> None:
    size, threads = len(memory) >> 30, torch.get_num_threads()
    print(f"{torch.cuda.get_device_name()}, {size} GiB, {threads} CPU threads. Times in µs.\n")
    print(f"| Workload | KiB read | {' | '.join(COLUMNS)} |\n|---|{'--:|' * (len(COLUMNS) + 1)}")
    for row in json.loads((FOLDER / "workloads.json").read_text()):
        if row.get("op") == "row_gather":
            case = Case(row, memory)
            times = " | ".join(f"{measure(case):.1f}" for measure in COLUMNS.values())
            print(f"| {row['name']} | {case.bytes / 1024:.0f} | {times} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=8, help="the size of the table")
    report(torch.empty(parser.parse_args().gib << 30, dtype=torch.uint8, pin_memory=True))


if __name__ == "__main__":
    main()

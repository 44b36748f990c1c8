#!/usr/bin/env python3
"""Times a model's worth of layers in one CUDA graph, for Kiln and for the best installed peer.

Each layer has its own KV cache or experts, launches may overlap, and the graph is replayed until
power limits the clock. None of that holds for the cold launches of compare.py.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import best_peers
import torch
from attention_task import Batch
from best_peers import BestPeer
from kiln_program import FOLDER
from moe_task import Layer
from peer import Row, Run
from peer_process import summarize
from timing import capture, median_us

import kiln.torch

# The rows of workloads.json that make up a layer.
CASES = (
    ("decode/llama8b-1x1k",),
    ("decode/llama8b-64x4k",),
    ("prefill/llama8b-paged-4x4k",),
    ("mla/h128-64x4k",),
    ("moe/qwen30b-t16",),
    ("moe/qwen30b-t1024",),
    ("decode/llama8b-16x4k", "moe/qwen30b-t16"),
)
# Peers whose cold launches are this close may change places in the graph.
CONTENDING_RATIO = 1.05

Task = Batch | Layer


@dataclass(frozen=True)
class Contender:
    name: str
    setting: str
    build: Callable[[Task], Run]


@dataclass(frozen=True)
class Timing:
    """Of one layer."""

    name: str
    settings: list[str]
    cold_us: float
    us: float


def kiln_attention(batch: Batch) -> Run:
    pages: dict[str, Any] = {"kv_lens": batch.kv_lens_tensor, "block_table": batch.page_table}
    tensors = (batch.q, batch.k, batch.v, batch.q_starts)
    return lambda: kiln.torch.attention(*tensors, max_q_len=max(batch.q_lens), **pages)


def kiln_mla(batch: Batch) -> Run:
    descriptor = kiln.torch.describe("mla", q_heads=batch.q_heads, page_size=batch.page_size)
    cache = batch.k.squeeze(2)

    def run() -> torch.Tensor:
        out = batch.new_out()
        kiln.torch.run(
            descriptor,
            q_latent=batch.q[..., : batch.latent_dim],
            q_rope=batch.q[..., batch.latent_dim :],
            kv_latent=cache[..., : batch.latent_dim],
            kv_rope=cache[..., batch.latent_dim :],
            out=out,
            q_starts=batch.q_starts,
            kv_lens=batch.kv_lens_tensor,
            block_table=batch.page_table,
            scale=batch.scale,
        )
        return out

    return run


def kiln_moe(layer: Layer) -> Run:
    descriptor = kiln.torch.describe(
        "moe",
        experts=layer.experts,
        top_k=layer.top_k,
        hidden=layer.hidden,
        intermediate=layer.intermediate,
    )

    def run() -> torch.Tensor:
        out = torch.empty_like(layer.x)
        kiln.torch.run(
            descriptor,
            x=layer.x,
            out=out,
            gate_up=layer.gate_up.values,
            down=layer.down.values,
            router_logits=layer.logits,
        )
        return out

    return run


def build_kiln(task: Task) -> Run:
    if isinstance(task, Layer):
        return kiln_moe(task)
    return kiln_mla(task) if task.latent_dim else kiln_attention(task)


def build_peer(peer: BestPeer, setting: str, task: Task) -> Run:
    return peer.builders(task)[setting]()


def fastest_peers(peers: list[BestPeer], task: Task) -> list[Contender]:
    """Each at the setting of its fastest cold launch. Failures are reported and passed over."""
    best: dict[BestPeer, tuple[float, str]] = {}
    for peer in peers:
        for setting, build in peer.builders(task).items():
            try:
                run = build()
                task.check(run())
                timed = median_us(run), setting
                best[peer] = min(timed, best.get(peer, timed))
            except Exception as error:
                print(f"{peer.name} ({setting}) failed with {summarize(error)}", file=sys.stderr)
    return [
        Contender(peer.name, setting, partial(build_peer, peer, setting))
        for peer, (us, setting) in best.items()
        if us <= CONTENDING_RATIO * min(best.values())[0]
    ]


def sustained_us(graph: torch.cuda.CUDAGraph, seconds: float) -> float:
    """A replay's time in the second half of an unbroken run, by when the clock has settled."""

    def mean_us(unmeasured: int, measured: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(unmeasured):
            graph.replay()
        start.record()
        for _ in range(measured):
            graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / measured

    replays = math.ceil(seconds / 2 * 1e6 / mean_us(1, 1))
    return mean_us(replays, replays)


def time_layers(
    layers: list[list[Task]], contenders: Sequence[Contender], seconds: float
) -> Timing:
    """A layer's tasks have a contender each."""
    runs = [[c.build(task) for c, task in zip(contenders, tasks, strict=True)] for tasks in layers]
    cold_us = median_us(lambda: [run() for run in runs[0]])
    outs: list[list[torch.Tensor]] = []

    def launch() -> None:
        outs[:] = [[run() for run in layer] for layer in runs]

    graph = capture(launch)
    for out in outs[-1]:
        out.zero_()
    us = sustained_us(graph, seconds) / len(layers)
    for task, out in zip(layers[-1], outs[-1], strict=True):
        task.check(out)
    name = " + ".join(contender.name for contender in contenders)
    return Timing(name, [contender.setting for contender in contenders], cold_us, us)


def time_case(rows: list[Row], peers: list[BestPeer], count: int, seconds: float) -> list[Timing]:
    """Kiln's timing, then the peers', fastest first."""
    layers: list[list[Task]] = [
        [Layer(row) if "experts" in row else Batch(row) for row in rows] for _ in range(count)
    ]
    teams = product(*(fastest_peers(peers, task) for task in layers[0]))
    ours = time_layers(layers, [Contender("Kiln", "", build_kiln)] * len(rows), seconds)
    theirs = [time_layers(layers, team, seconds) for team in teams]
    return [ours, *sorted(theirs, key=lambda timing: timing.us)]


def loaded_peers(pattern: str) -> list[BestPeer]:
    peers = []
    for peer in best_peers.installed():
        if re.search(pattern, peer.name):
            try:
                peer.load()
                peers.append(peer)
            except Exception as error:
                print(f"{peer.name} failed with {summarize(error)}", file=sys.stderr)
    return peers


def table_line(name: str, ours: Timing, theirs: list[Timing]) -> str:
    line = f"| {name} | {ours.cold_us:.1f} | {ours.us:.1f} |"
    if not theirs:
        return line + " | | | |"
    best = theirs[0]
    return line + f" {best.name} | {best.cold_us:.1f} | {best.us:.1f} | {best.us / ours.us:.2f} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="32 need up to 75 GB")
    parser.add_argument("--seconds", type=float, default=1, help="of replays, for each graph")
    parser.add_argument("--filter", default="", help="only cases whose rows match this regex")
    parser.add_argument("--peers", default="", help="only peers whose name matches this regex")
    parser.add_argument("--output", type=Path, default=Path("layers.json"), help="for JSON")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    rows = {row["name"]: row for row in json.loads((FOLDER / "workloads.json").read_text())}
    peers = loaded_peers(arguments.peers)
    gpu = torch.cuda.get_device_name()
    report: dict[str, Any] = {"gpu": gpu, "layers": arguments.layers, "results": []}

    print(f"{gpu}. µs for each of {arguments.layers} layers.\n")
    print("| Layer | Kiln, cold | In the graph | Best peer | Cold | In the graph | Speed-up |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for case in CASES:
        name = " + ".join(case)
        if not re.search(arguments.filter, name):
            continue
        parts = [rows[part] for part in case]
        ours, *theirs = time_case(parts, peers, arguments.layers, arguments.seconds)
        print(table_line(name, ours, theirs), flush=True)
        timings = {"kiln": asdict(ours), "peers": [asdict(timing) for timing in theirs]}
        report["results"].append({"name": name, **timings})
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()

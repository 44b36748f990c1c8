#!/usr/bin/env python3
"""Compares `kiln search`, given a fifth of the evaluations, with a sweep and with random search."""

import argparse
import json
import math
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln_program import default_kiln

SHARE = 5
NEAR = 1.02


@dataclass(frozen=True)
class Case:
    name: str
    descriptor: dict[str, Any]
    bucket: str
    varied: str = ""


def _attention(q_heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    heads = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return {"op": "attention", "page_size": 16} | heads


PREFILL_FIELDS = "wgmma rows keys kv_stages q_stages q_in_registers take_turns blocks_per_sm"
CASES = [
    Case("llama8b-decode-2x3k", _attention(32, 8, 128), "decode_r8"),
    Case("llama8b-spec4-24x3k", _attention(32, 8, 128), "speculative"),
    Case("short-conv-4x1k", {"op": "short_conv", "channels": 8192}, "large"),
    Case("placement-8k", {"op": "placement", "experts": 896, "ranks": 64, "top_k": 16}, "large"),
    Case(
        "d256-prefill-3x2500",
        _attention(16, 2, 256),
        "prefill",
        ",".join(f"prefill_{field}" for field in PREFILL_FIELDS.split()),
    ),
]


class Kiln:
    """Searches in a cache of its own, and takes binaries from `layer`."""

    def __init__(self, program: str, cache: Path, layer: str | None) -> None:
        self._program = program
        self._flags = [
            "--json",
            "--cache",
            str(cache),
            *(["--cache-layer", layer] if layer else []),
        ]

    def run(self, *words: str, text: str = "") -> Any:
        command = [self._program, *words, *self._flags]
        done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=False)
        return json.loads(done.stdout)


def sweep(kiln: Kiln, case: Case, subject: list[str]) -> dict[str, Any]:
    """Times the whole space. A config that may not win has no time."""
    kiln.run("search", *subject, "--evaluations", "0")
    row = kiln.run("search", "space", *subject)
    bare = json.dumps(row | {"configs": []})
    listed = kiln.run("bench", "-", "--candidates", "--dry-run", text=bare)["results"]
    times = {
        json.dumps(result["config"]): round(result["us"], 2)
        for result in kiln.run("bench", "-", text=json.dumps(row))["results"]
        if not result["spill_bytes"] and not result["serialised"]
    }
    return {
        "name": case.name,
        "fields": list(row["configs"][0]),
        "candidates": sum(result["config"] in row["configs"] for result in listed),
        "points": [[*config.values(), times.get(json.dumps(config))] for config in row["configs"]],
    }


def expected_best(times: list[float], space: int, draws: int) -> float:
    """Of `draws` configs chosen at random, given that one has a time. `times` is sorted."""
    ways = [math.comb(space - rank - 1, draws - 1) for rank in range(len(times))]
    return sum(count / sum(ways) * us for count, us in zip(ways, times, strict=True))


def compare(kiln: Kiln, subject: list[str], swept: dict[str, Any]) -> str:
    """All times are the sweep's, so that noise favours no side."""
    points = {tuple(point[:-1]): point[-1] for point in swept["points"]}
    times = sorted(us for us in points.values() if us)
    budget = len(points) // SHARE
    kiln.run("search", *subject, "--evaluations", str(budget - 1))
    attempts = kiln.run("search", "show", *subject[:3])["searches"][0]["attempts"]
    path = [points.get(tuple(attempt["config"].values())) or math.inf for attempt in attempts]
    near = [i + 1 for i, us in enumerate(path) if us <= NEAR * times[0]]
    random_near = (len(points) + 1) / (sum(us <= NEAR * times[0] for us in times) + 1)
    found = [path[0], min(path), expected_best(times, len(points), budget)]
    excess = [f"{100 * (us / times[0] - 1):.1f}%" for us in found]
    cells = [swept["name"], len(points), times[0], *excess, near[0] if near else "never"]
    return f"| {' | '.join(map(str, cells))} | {random_near:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kiln", default=str(default_kiln()))
    parser.add_argument("--cache-layer", help="a cache that holds compiled kernels")
    parser.add_argument("--filter", default="", help="only cases whose name matches this regex")
    parser.add_argument("--sweeps", type=Path, help="write each sweep here, as a line of JSON")
    arguments = parser.parse_args()
    print("| Workload | Configs | Best, µs | Guess | Search | Random | To 2%: search | random |")
    for case in CASES:
        if not re.search(arguments.filter, case.name):
            continue
        subject = [json.dumps(case.descriptor), "--bucket", case.bucket]
        subject += ["--vary", case.varied] if case.varied else []
        with tempfile.TemporaryDirectory() as folder:
            kiln = Kiln(arguments.kiln, Path(folder) / "cache.db", arguments.cache_layer)
            swept = sweep(kiln, case, subject)
            if arguments.sweeps:
                with arguments.sweeps.open("a") as lines:
                    print(json.dumps(swept, separators=(",", ":")), file=lines)
            print(compare(kiln, subject, swept), flush=True)


if __name__ == "__main__":
    main()

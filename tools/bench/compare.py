#!/usr/bin/env python3
"""Times Kiln beside the peers that come with PyTorch, and prints a Markdown table."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from attention_peers import attention_settings
from delta_rule_peers import delta_rule_settings
from gemm_peers import gemm_settings
from kiln_program import FOLDER, default_kiln, run_bench
from mamba_peers import mamba_settings
from moe_peers import moe_settings
from peer import Row, Setting
from residual_peers import residual_settings
from timing import median_us


@dataclass
class Result:
    name: str
    group: str
    us: float
    floor_us: float
    peers_us: dict[str, float] = field(default_factory=dict)
    peer_errors: dict[str, str] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        """Kiln's time over the best peer's."""
        return self.us / min(self.peers_us.values()) if self.peers_us else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kiln", type=Path, default=default_kiln(), help="the kiln program")
    parser.add_argument("--workloads", type=Path, default=FOLDER / "workloads.json")
    parser.add_argument("--filter", help="only rows whose name matches this regex")
    parser.add_argument("--flex", action="store_true", help="add FlexAttention: seconds a row")
    parser.add_argument("--output", type=Path, default=Path("comparison.json"), help="for JSON")
    return parser.parse_args()


def summarize(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def settings_for(row: Row, with_flex: bool) -> Iterator[Setting]:
    if row.get("group") in ("kda", "delta_rule"):
        return delta_rule_settings(row)
    if row.get("op") in ("mamba", "short_conv"):
        return mamba_settings(row)
    if row.get("op") == "gemm":
        return gemm_settings(row)
    if row.get("group") == "residual":
        return residual_settings(row)
    return moe_settings(row) if "tokens" in row else attention_settings(row, with_flex)


def time_peers(row: Row, with_flex: bool, result: Result) -> None:
    """Peers raise errors of many types, and none of them may end the run."""
    quantised = "fp8" in row.get("kv_dtype", "") or row.get("weights", "bf16") != "bf16"
    if "latent_dim" in row or (quantised and row.get("op") != "gemm"):
        return  # PyTorch has no kernel for the same task.
    if row.get("op") in ("indexer", "top_k", "sparse_prefill"):
        return  # sparse.py has their peers.
    if row.get("op") in ("placement", "row_gather"):
        return  # The first has no peer in PyTorch, and row_gather.py has those of the second.
    try:
        for setting in settings_for(row, with_flex):
            try:
                setting.check(setting.run())
                us = median_us(setting.run)
                result.peers_us[setting.peer] = min(us, result.peers_us.get(setting.peer, us))
            except Exception as error:
                result.peer_errors[setting.peer] = summarize(error)
    except Exception as error:
        result.peer_errors["set-up"] = summarize(error)


def table_line(result: Result) -> str:
    ranked = sorted(result.peers_us.items(), key=lambda peer: peer[1])
    peers = ", ".join(f"{name} {us:.1f}" for name, us in ranked)
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}"
    return f"| {result.name} | {result.floor_us:.1f} | {result.us:.1f} | {peers} | {ratio} |"


def mean_ratios(results: list[Result]) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for result in results:
        if result.ratio is not None:
            groups.setdefault(result.group, []).append(result.ratio)
    return {group: statistics.geometric_mean(ratios) for group, ratios in groups.items()}


def main() -> int:
    arguments = parse_arguments()
    only = ["--filter", arguments.filter] if arguments.filter else []
    report = run_bench(arguments.kiln, [str(arguments.workloads), *only])
    rows = {row["name"]: row for row in json.loads(arguments.workloads.read_text())}
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}

    print(
        f"{report['gpu']}, PyTorch {versions['torch']}, cuDNN {versions['cudnn']}. Times in µs.\n"
    )
    print("| Workload | Floor | Kiln | Peers, fastest first | Kiln / best peer |")
    print("|---|--:|--:|---|--:|")
    results = []
    for timed in report["results"]:
        row = rows[timed["name"]]
        result = Result(row["name"], row.get("group", "all"), timed["us"], timed["floor_us"])
        time_peers(row, arguments.flex, result)
        results.append(result)
        print(table_line(result), flush=True)

    print()
    means = mean_ratios(results)
    for group, mean in means.items():
        print(f"- {group}: geometric mean of Kiln / best peer {mean:.3f}")
    for result in results:
        for peer, error in result.peer_errors.items():
            print(f"- {result.name}: {peer} failed with {error}")
    for failure in report["failures"]:
        print(f"- {failure['name']}: Kiln failed with {failure['detail']}")

    comparison = {
        **report,
        "versions": versions,
        "results": [asdict(result) for result in results],
        "mean_ratios": means,
    }
    arguments.output.write_text(json.dumps(comparison, indent=2) + "\n")
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())

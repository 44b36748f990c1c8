#!/usr/bin/env python3
"""Times Kiln beside every peer that is installed, and prints a Markdown table."""

import argparse
import json
import re
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import best_peers
import torch
from kiln_program import FOLDER, default_kiln, run_bench
from peer import Row
from peer_process import PeerProcess, Trial
from pytorch_peers import pytorch_settings

SKEWED_FROM_TOKENS = 1024


@dataclass
class Result:
    name: str
    group: str
    us: float
    floor_us: float
    trials: list[Trial]

    def best_us(self, control: bool) -> dict[str, float]:
        """Each peer's time at its best setting, fastest first."""
        best: dict[str, float] = {}
        for us, peer in sorted(
            (t.us, t.peer) for t in self.trials if t.us and t.control == control
        ):
            best.setdefault(peer, us)
        return best

    @property
    def ratio(self) -> float | None:
        """Kiln's time over the best peer's."""
        peers = self.best_us(control=False)
        return self.us / min(peers.values()) if peers else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kiln", type=Path, default=default_kiln(), help="the kiln program")
    parser.add_argument("--workloads", type=Path, default=FOLDER / "workloads.json")
    parser.add_argument("--filter", help="only rows whose name matches this regex")
    names = ", ".join(["PyTorch", *(peer.name for peer in best_peers.BEST_PEERS)])
    parser.add_argument("--peers", default="", help=f"only those that match this regex: {names}")
    parser.add_argument("--skip", help="leave out each 'PEER ROW' that matches this regex")
    parser.add_argument("--skewed", action="store_true", help="repeat large MoE rows, skewed")
    parser.add_argument("--flex", action="store_true", help="add FlexAttention: seconds a row")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=600,
        help="a peer's seconds for a row, compiles included",
    )
    parser.add_argument("--output", type=Path, default=Path("comparison.json"), help="for JSON")
    return parser.parse_args()


def with_skewed(rows: list[Row]) -> list[Row]:
    """Their own group keeps them out of the MoE's mean."""
    skewed = {"group": "moe-skewed", "options": {"skewed": True}}
    return rows + [
        {**row, **skewed, "name": f"{row['name']}-skewed"}
        for row in rows
        if row.get("group") == "moe" and row["tokens"] >= SKEWED_FROM_TOKENS
    ]


def time_kiln(arguments: argparse.Namespace, rows: list[Row]) -> dict[str, Any]:
    only = ["--filter", arguments.filter] if arguments.filter else []
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(rows, file)
        file.flush()
        return run_bench(arguments.kiln, [file.name, *only])


def start_peers(arguments: argparse.Namespace) -> list[PeerProcess]:
    start = partial(PeerProcess, time_limit=arguments.time_limit)
    processes = [
        start(peer.name, peer.settings, peer.load)
        for peer in best_peers.installed()
        if re.search(arguments.peers, peer.name)
    ]
    if re.search(arguments.peers, "PyTorch"):
        processes.append(
            start("PyTorch", partial(pytorch_settings, with_flex=arguments.flex), None)
        )
    return processes


def time_peers(processes: list[PeerProcess], row: Row, skip: str | None) -> list[Trial]:
    if skip:
        processes = [
            each for each in processes if not re.search(skip, f"{each.name} {row['name']}")
        ]
    for process in processes:
        process.prepare(row)
    for process in processes:
        process.await_prepared()
    return [trial for process in processes for trial in process.time()]


def table_line(result: Result) -> str:
    peers, controls = (
        ", ".join(f"{name} {us:.1f}" for name, us in result.best_us(control).items())
        for control in (False, True)
    )
    ratio = "" if result.ratio is None else f"{result.ratio:.3f}"
    times = f"{result.floor_us:.1f} | {result.us:.1f}"
    return f"| {result.name} | {times} | {peers} | {ratio} | {controls} |"


def mean_ratios(results: list[Result]) -> dict[str, float]:
    groups: dict[str, list[float]] = {}
    for result in results:
        if result.ratio is not None:
            groups.setdefault(result.group, []).append(result.ratio)
    return {group: statistics.geometric_mean(ratios) for group, ratios in groups.items()}


def save(path: Path, report: dict[str, Any], results: list[Result]) -> None:
    entries = [
        {**asdict(result), "peers_us": result.best_us(False), "controls_us": result.best_us(True)}
        for result in results
    ]
    comparison = {**report, "results": entries, "mean_ratios": mean_ratios(results)}
    path.write_text(json.dumps(comparison, indent=2) + "\n")


def print_summary(report: dict[str, Any], results: list[Result]) -> None:
    for group, mean in mean_ratios(results).items():
        print(f"- {group}: geometric mean of Kiln / best peer {mean:.3f}")
    for result in results:
        for trial in result.trials:
            if trial.error:
                setting = f" ({trial.setting})" if trial.setting else ""
                print(f"- {result.name}: {trial.peer}{setting} failed with {trial.error}")
    for failure in report["failures"]:
        print(f"- {failure['name']}: Kiln failed with {failure['detail']}")


def compare(arguments: argparse.Namespace, processes: list[PeerProcess]) -> int:
    listed = json.loads(arguments.workloads.read_text())
    listed = with_skewed(listed) if arguments.skewed else listed
    rows = {row["name"]: row for row in listed}
    cudnn = torch.backends.cudnn.version()
    report = time_kiln(arguments, listed)
    report["versions"] = {"torch": torch.__version__, "cudnn": cudnn}

    print(f"{report['gpu']}, PyTorch {torch.__version__}, cuDNN {cudnn}. Times in µs.\n")
    print("| Workload | Floor | Kiln | Peers, fastest first | Kiln / best peer | Controls |")
    print("|---|--:|--:|---|--:|---|")
    results: list[Result] = []
    save(arguments.output, report, results)
    for timed in report["results"]:
        row = rows[timed["name"]]
        trials = time_peers(processes, row, arguments.skip)
        group = row.get("group", "all")
        results.append(Result(row["name"], group, timed["us"], timed["floor_us"], trials))
        print(table_line(results[-1]), flush=True)
        # After each row, so that a run which is cut short keeps what it has.
        save(arguments.output, report, results)
    print()
    print_summary(report, results)
    return 1 if report["failures"] else 0


def main() -> int:
    arguments = parse_arguments()
    # They import their libraries while Kiln is timed.
    processes = start_peers(arguments)
    try:
        return compare(arguments, processes)
    finally:
        for process in processes:
            process.stop()


if __name__ == "__main__":
    sys.exit(main())

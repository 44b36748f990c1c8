#!/usr/bin/env python3
"""Prints the README's chart, from the tables of docs/performance.md.

tools/bench/chart.py docs/performance.md > docs/speed.svg
"""

import math
import statistics
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

# Each section of the page that is drawn, and the peers in it.
SECTIONS = {
    "Decode": "FlashAttention-3, FlashInfer",
    "Prefill": "FlashAttention-3, FlashInfer",
    "MLA": "those and FlashMLA",
    "MoE": "vLLM, DeepGEMM, Triton",
}
WIDTH, LEFT, RIGHT, TOP, ROW = 760, 200, 680, 62, 46
TICKS = (0.9, 1, 1.25, 1.5, 2, 2.75)
INK, FAINT, FASTER, SLOWER = "#1f2328", "#656d76", "#c2410c", "#0969da"


def speed_ups(page: str, section: str) -> list[float]:
    body = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    header, _, *rows = (line.split("|") for line in body.splitlines() if line.startswith("|"))
    column = header.index(" Speed-up ")
    return [float(row[column]) for row in rows]


def x_of(ratio: float) -> int:
    share = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + share * (RIGHT - LEFT))


def text(x: int, y: int, words: str, style: str = "", fill: str = INK) -> str:
    return f'<text x="{x}" y="{y}" fill="{fill}" {style}>{escape(words)}</text>'


def draw_group(y: int, section: str, ratios: list[float]) -> Iterator[str]:
    mean = statistics.geometric_mean(ratios)
    yield text(16, y - 1, section, 'font-weight="bold" font-size="14"')
    yield text(16, y + 14, SECTIONS[section], fill=FAINT)
    width = x_of(mean) - x_of(1)
    yield f'<rect x="{x_of(1)}" y="{y - 14}" width="{width}" height="28" fill="#fed7aa"/>'
    for index, ratio in enumerate(sorted(ratios)):
        # Staggered, so that close ones do not hide each other.
        position = f'cx="{x_of(ratio)}" cy="{y + 8 * (index % 3 - 1)}"'
        yield f'<circle {position} r="3" fill="{FASTER if ratio >= 1 else SLOWER}"/>'
    yield text(WIDTH - 16, y + 5, f"{mean:.2f}×", 'text-anchor="end" font-size="15"')


def draw(page: str) -> Iterator[str]:
    bottom = TOP + ROW * len(SECTIONS)
    size = f'width="{WIDTH}" height="{bottom + 28}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield text(16, 26, "Speed-up over the best peer, on an H100", 'font-size="16"')
    yield text(16, 45, "A dot is one workload, and a bar their geometric mean.", fill=FAINT)
    for tick in TICKS:
        stroke = INK if tick == 1 else "#d0d7de"
        yield f'<path d="M{x_of(tick)} {TOP}V{bottom}" stroke="{stroke}"/>'
        yield text(x_of(tick), bottom + 16, f"{tick}×", 'text-anchor="middle"', FAINT)
    for row, section in enumerate(SECTIONS):
        yield from draw_group(TOP + ROW * row + ROW // 2, section, speed_ups(page, section))
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(Path(sys.argv[1]).read_text()), sep="\n")

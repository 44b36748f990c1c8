"""Times a peer the way that `kiln bench` times Kiln."""

import statistics
from collections.abc import Callable

import torch

Launch = Callable[[], object]

FLUSH_BYTES = 256 << 20
WARM_UP_REPLAYS = 5
TIMED_REPLAYS = 30


def capture(launch: Launch) -> torch.cuda.CUDAGraph:
    # Eager calls first, so that compiling and autotuning are over before the capture.
    launch()
    launch()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return graph


def median_us(launch: Launch, before: Launch = lambda: None) -> float:
    return replay_us(capture(launch), before)


def replay_us(graph: torch.cuda.CUDAGraph, before: Launch = lambda: None) -> float:
    """The median time between two events around one graph replay, with a cold L2.

    `before` comes ahead of each replay, and is not timed.
    """
    evictor = torch.ones(FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    spans = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for _ in range(WARM_UP_REPLAYS + TIMED_REPLAYS)
    ]
    for start, end in spans:
        before()
        # A read: a write would leave dirty lines to be written back during the replay.
        evictor.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(
        start.elapsed_time(end) for start, end in spans[WARM_UP_REPLAYS:]
    )

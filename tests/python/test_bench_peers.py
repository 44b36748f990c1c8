"""What tools/bench does around its peers that needs no GPU."""

import os
import time
from functools import partial
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def bench_folder(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools/bench")


@pytest.mark.parametrize(
    ("load", "time_limit", "error"),
    [
        (partial(time.sleep, 600), 0.1, "no answer in 0.1 s"),
        (partial(os._exit, 1), 600, "the end of its process"),
    ],
    ids=["hang", "exit"],
)
def test_a_lost_peer_is_reported_and_stopped(load, time_limit, error):
    from peer_process import PeerProcess, Trial

    peer = PeerProcess("lost", iter, load, time_limit)
    peer.prepare({})
    peer.await_prepared()
    assert peer.time() == [Trial("lost", error=error)]
    assert not peer.process.is_alive()


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 4), (256, 8), (64, 3)])
def test_skewed_logits_send_half_the_tokens_to_every_tenth_expert(experts, top_k):
    from moe_task import draw_logits

    ids = draw_logits(100, experts, top_k, skewed=True).topk(top_k).indices
    assert (ids % 10 == 0).sum() == ids.numel() / 2

"""FlashKDA, with the norms, gate and sigmoid in its kernels and a float32 state in and out."""

from functools import partial

import flash_kda
import torch
from kda_task import Recurrence
from peer import Run

from best_peers import Builders

HEAD_DIM = 128


def build(batch: Recurrence, gate_bound: float) -> Run:
    out, final_state = torch.empty_like(batch.qkv[2]), torch.empty_like(batch.state)
    inputs = (*batch.qkv, batch.gate, batch.beta, HEAD_DIM**-0.5)
    gate = (batch.a_log, batch.gate_bias, -gate_bound)

    def run() -> torch.Tensor:
        flash_kda.fwd(*inputs, out, *gate, batch.state, final_state)
        return out

    return run


def builders(batch: Recurrence) -> Builders:
    if batch.gate_bound is None or batch.state.shape[-1] != HEAD_DIM:
        return {}
    return {"stacked": partial(build, batch, batch.gate_bound)}

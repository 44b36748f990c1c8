"""A whole MoE layer, from the logits, around torch._grouped_mm."""

from collections.abc import Iterator

import torch
from moe_kernels import combine, swiglu
from moe_task import Layer
from peer import Row, Setting


def moe_settings(row: Row) -> Iterator[Setting]:
    layer = Layer(row)
    expert_ids = torch.arange(layer.experts, dtype=torch.int16, device="cuda")
    row_ids = torch.arange(layer.tokens * layer.top_k, device="cuda")

    def run() -> torch.Tensor:
        weights, ids = layer.route(layer.logits)
        # Narrow keys take fewer passes of the radix sort.
        sorted_ids, slot_of_row = ids.flatten().to(torch.int16).sort()
        ends = torch.searchsorted(sorted_ids, expert_ids, right=True, out_int32=True)
        row_of_slot = torch.empty_like(slot_of_row).scatter_(0, slot_of_row, row_ids)

        rows = layer.x.index_select(0, slot_of_row // layer.top_k)
        gate_up = torch._grouped_mm(rows, layer.gate_up.values.transpose(1, 2), offs=ends)
        activations = rows.new_empty(len(rows), layer.intermediate)
        swiglu(gate_up, activations)
        products = torch._grouped_mm(activations, layer.down.values.transpose(1, 2), offs=ends)
        return combine(products, weights, row_of_slot)

    yield Setting("grouped_mm", run, layer.check, stateless=True)

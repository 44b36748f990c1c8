"""Placing one step's experts so that every rank has the same load."""

from typing import NamedTuple

import torch
from torch import Tensor

import kiln
from kiln.torch._dispatch import describe, run


class Placement(NamedTuple):
    """The int32 results of `kiln_placement_args`."""

    dest_ranks: Tensor
    dest_rows: Tensor
    row_starts: Tensor
    row_counts: Tensor
    copied_experts: Tensor


def placement(
    expert_ids: Tensor, counts: Tensor, *, rank: int, slots: int = 0, row_multiple: int = 1
) -> Placement:
    """Where this rank's pairs go, what it computes, and which experts every rank copies.

    `counts` is int32 `[ranks, experts]`: how often each expert occurs in each rank's `expert_ids`.
    """
    if expert_ids.dim() != 2 or counts.dim() != 2:
        raise kiln.InvalidArgumentError(
            f"expert_ids and counts have {expert_ids.dim()} and {counts.dim()} axes; pass them as "
            "[tokens, top_k] and [ranks, experts]"
        )
    if slots < 0:
        raise kiln.InvalidArgumentError(f"slots is {slots}; pass 0 or more")
    ranks, experts = counts.shape
    descriptor = describe("placement", experts=experts, ranks=ranks, top_k=expert_ids.shape[1])

    def integers(*shape: int) -> Tensor:
        return expert_ids.new_empty(shape, dtype=torch.int32)

    plan = Placement(
        dest_ranks=integers(*expert_ids.shape),
        dest_rows=integers(*expert_ids.shape),
        row_starts=integers(experts + slots + 1),
        row_counts=integers(experts + slots),
        copied_experts=integers(ranks, slots),
    )
    run(
        descriptor,
        expert_ids=expert_ids,
        counts=counts,
        dest_ranks=plan.dest_ranks,
        dest_rows=plan.dest_rows,
        row_starts=plan.row_starts,
        row_counts=plan.row_counts,
        copied_experts=plan.copied_experts,
        rank=rank,
        row_multiple=row_multiple,
    )
    return plan

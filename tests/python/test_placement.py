"""kiln.torch.placement, with every rank of a deployment played on one device."""

import pytest
import torch

import kiln
import kiln.torch

EXPERTS, RANKS, TOP_K = 96, 8, 4


def route(tokens, device):
    """Each rank's choices, which favour some experts, and the counts that they would gather."""
    taste = 2 * torch.randn(EXPERTS)
    ids = [(taste + torch.randn(count, EXPERTS)).topk(TOP_K).indices for count in tokens]
    counts = torch.stack([each.flatten().bincount(minlength=EXPERTS) for each in ids])
    return [each.to(device) for each in ids], counts.int().to(device)


@pytest.mark.parametrize("tokens", [[300] * RANKS, [0, 1, 700, 3, 0, 64, 9, 2]])
@pytest.mark.parametrize(("slots", "row_multiple"), [(0, 1), (2, 16), (EXPERTS // RANKS, 1)])
def test_the_ranks_plans_make_one_balanced_dispatch(device, tokens, slots, row_multiple):
    ids, counts = route(tokens, device)
    plans = [
        kiln.torch.placement(each, counts, rank=rank, slots=slots, row_multiple=row_multiple)
        for rank, each in enumerate(ids)
    ]
    share, remainder = divmod(sum(tokens) * TOP_K, RANKS)
    capacity = share + 1 + 2 * (EXPERTS // RANKS) * (row_multiple - 1)
    arrived = torch.full((RANKS, capacity), -1, device=device)
    for each, plan in zip(ids, plans, strict=True):
        arrived[plan.dest_ranks, plan.dest_rows] = each

    for rank, plan in enumerate(plans):
        assert torch.equal(plan.copied_experts, plans[0].copied_experts)
        assert (arrived[rank] >= 0).sum() == share + (rank < remainder) == plan.row_counts.sum()
        assert not (plan.row_starts % row_multiple).any()
        expected = torch.full_like(arrived[rank], -1)
        for group, expert in enumerate([*range(EXPERTS), *plan.copied_experts[rank].tolist()]):
            expected[plan.row_starts[group] :][: plan.row_counts[group]] = expert
        assert torch.equal(arrived[rank], expected)
        if slots == EXPERTS // RANKS:  # then no weights are read from afar
            assert (plan.row_counts[:EXPERTS].nonzero() // slots == rank).all()


def test_it_compiles(device):
    ids, counts = route([40] * RANKS, device)
    compiled = torch.compile(kiln.torch.placement, fullgraph=True, backend="aot_eager")
    for rank in (3, 4):
        got = compiled(ids[rank], counts, rank=rank, slots=2)
        expected = kiln.torch.placement(ids[rank], counts, rank=rank, slots=2)
        assert all(map(torch.equal, got, expected))


def test_mistakes_are_named(device):
    ids, counts = route([4] * RANKS, device)
    with pytest.raises(kiln.InvalidArgumentError, match=r"\[ranks, experts\]"):
        kiln.torch.placement(ids[0], counts[0], rank=0)
    with pytest.raises(kiln.InvalidArgumentError, match="rank is 8"):
        kiln.torch.placement(ids[0], counts, rank=RANKS)
    with pytest.raises(kiln.InvalidArgumentError, match="slots is -1"):
        kiln.torch.placement(ids[0], counts, rank=0, slots=-1)
    with pytest.raises(kiln.UnsupportedError, match="divisor"):
        kiln.torch.placement(ids[0], counts[:7], rank=0)

"""The tensors of a plain KDA row, and their check."""

import torch
from delta_rule_peers import Batch
from peer import require_close


class Recurrence(Batch):
    """Its state is [requests, heads, value, key]."""

    FIELDS = frozenset({"batch", "heads", "head_dim"})

    def check(self, out: torch.Tensor) -> None:
        expected = self.expected(value_major=True)
        require_close(out[0, : len(expected)], expected)

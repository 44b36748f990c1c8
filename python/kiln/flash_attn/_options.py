"""FlashAttention's options in Kiln's terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

import kiln

# Of a descriptor's window. No sequence is longer.
_WIDEST_WINDOW = 2**30


def refuse(name: str, is_set: bool, remedy: str) -> None:
    if is_set:
        raise kiln.UnsupportedError(f"Kiln cannot honour {name}; {remedy}")


def refuse_others(qv: Tensor | None, pack_gqa: bool | None, sm_margin: int) -> None:
    refuse("qv", qv is not None, 'use an "mla" descriptor')
    refuse("pack_gqa", pack_gqa is not None, "leave it None, since the tiles are Kiln's choice")
    refuse("sm_margin", sm_margin != 0, "leave it 0")


def vector_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def masking(causal: bool, window_size: Sequence[int], chunk: int) -> dict[str, Any]:
    """FlashAttention's window counts the keys on each side of the query, and -1 means all."""
    left, right = (side if side < _WIDEST_WINDOW else -1 for side in window_size)
    if torch.compiler.is_compiling():  # an expression needs the numbers, not their symbols
        left, right, chunk = [int(guard_scalar(number)) for number in (left, right, chunk)]
    if causal or right == 0:
        if left >= 0 and chunk:
            return {"chunk": chunk, "mask": f"q_pos - kv_pos <= {left}"}
        return {"window": max(left + 1, 0), "chunk": chunk}
    terms = []
    if left >= 0:
        terms.append(f"(q_pos - kv_pos <= {left})")
    if right >= 0:
        terms.append(f"(kv_pos - q_pos <= {right})")
    if chunk:
        terms.append(f"(q_pos // {chunk} == kv_pos // {chunk})")
    return {"causal": False, "mask": " & ".join(terms) or None}


def scoring(scale: float | None, cap: float, slopes: Tensor | None) -> dict[str, Any]:
    # To Kiln, 0 would mean the default.
    refuse("softmax_scale", scale is not None and scale <= 0, "pass a positive number or None")
    options = {"scale": scale or 0.0}
    if slopes is None or slopes.dim() == 1:
        return options | {"soft_cap": max(cap, 0.0), "alibi_slopes": slopes}
    capped = f"{cap} * tanh(score / {cap})" if cap > 0 else "score"
    return options | {
        "score": f"{capped} - slopes[request, head] * abs(q_pos - kv_pos)",
        "inputs": {"slopes": slopes},
    }


def splitting(num_splits: int) -> dict[str, Any]:
    """Callers ask for one split to get results that do not depend on the batch."""
    refuse("num_splits", num_splits > 1, "pass 0, or 1 for results that no batch changes")
    return {"batch_invariant": num_splits == 1}

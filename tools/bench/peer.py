"""What the peers of every family have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Row = dict[str, Any]
Run = Callable[[], torch.Tensor]

# Relative L2. Loose, since it only has to tell that a peer was asked the right question.
TOLERANCE = 3e-2
FP8_TOLERANCE = 8e-2


@dataclass(frozen=True)
class Setting:
    """One way to run a peer on a row. A peer's time is that of its best setting."""

    peer: str
    run: Run
    check: Callable[[torch.Tensor], None]
    name: str = ""
    stateless: bool = False  # so that the check also holds after the timed replays
    control: bool = False  # given an easier task than Kiln's


def dtype_of(row: Row) -> torch.dtype:
    return torch.float16 if row.get("dtype") == "fp16" else torch.bfloat16


def require_close(got: torch.Tensor, expected: torch.Tensor, tolerance: float = TOLERANCE) -> None:
    error = float((got.float() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise ValueError(f"its output is off by {error:.2g}")

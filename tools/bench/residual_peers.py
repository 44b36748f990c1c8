"""The residual operations under torch.compile, and as transformers' own modules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from peer import Row, Setting, dtype_of, require_close
from torch import Tensor

EPS = 1e-6
STREAMS = 4

# What a run leaves: the next sublayer's input first, then the new residual and coefficients.
Results = tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    formula: Callable[[], Results]
    transformers: Callable[[], Results] | None = None


def normal(*shape: int, dtype: torch.dtype = torch.float32, std: float = 1) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=std)


def rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def attn_res_case(row: Row) -> Case:
    tokens, hidden, dtype = row["tokens"], row["hidden"], dtype_of(row)
    options = row.get("options", {})
    summarized = options.get("summary", False)
    blocks = normal(tokens, 1 if summarized else options.get("blocks", 8), hidden, dtype=dtype)
    prefix, y = normal(tokens, hidden, dtype=dtype), normal(tokens, hidden, dtype=dtype)
    query, lse = normal(hidden, std=hidden**-0.5), normal(tokens, 1)
    norm_weight = normal(hidden, dtype=dtype)

    def logits(sources: Tensor) -> Tensor:
        return (sources * query).sum(-1) * torch.rsqrt(sources.square().mean(-1) + EPS)

    def formula() -> Results:
        running = prefix + y
        stored, own = blocks.float(), running.float()[:, None]
        shares = torch.cat([lse if summarized else logits(stored), logits(own)], 1).softmax(1)
        mixed = (shares[:, :-1, None] * stored).sum(1) + shares[:, -1:] * own[:, 0]
        return (rms(mixed) * norm_weight).to(dtype), running

    return Case(formula)


CASES = {"attn_res": attn_res_case}


def residual_settings(row: Row) -> Iterator[Setting]:
    if row["op"] not in CASES:
        return
    case = CASES[row["op"]](row)
    expected = case.formula()

    def setting(peer: str, function: Callable[[], Results]) -> Setting:
        @torch.no_grad()
        def run() -> Tensor:
            return function()[0]

        return Setting(peer, run, lambda out: require_close(out, expected[0].float()))

    torch.compiler.reset()
    yield setting("torch.compile", torch.compile(case.formula, fullgraph=True, dynamic=False))
    if case.transformers is not None:
        yield setting("transformers", case.transformers)

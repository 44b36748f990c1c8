"""The tensors of a MoE row, with the routing that `kiln bench` draws, and their check."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from peer import FP8_TOLERANCE, TOLERANCE, Row, dtype_of, require_close
from torch.nn.functional import silu

FP8_BLOCK = 128
MXFP4_BLOCK = 32
E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
E2M1_RMS = 2.9
E8M0_BIAS = 127
LOGIT_RANGE = 8


@dataclass(frozen=True)
class Weights:
    """[experts, outputs, inputs]. MXFP4 has two inputs in a byte, the first in its low half."""

    values: torch.Tensor
    scales: torch.Tensor | None = None

    def dequantised(self, expert: int) -> torch.Tensor:
        values = self.values[expert]
        if self.scales is None:
            return values.float()
        scales = self.scales[expert].float()
        if values.dtype != torch.uint8:
            rows = scales.repeat_interleave(FP8_BLOCK, 0)
            return values.float() * rows.repeat_interleave(FP8_BLOCK, 1)
        codes = torch.stack([values & 15, values >> 4], -1).flatten(1).int()
        magnitudes = torch.tensor(E2M1_MAGNITUDES, device="cuda")
        powers = (scales - E8M0_BIAS).exp2().repeat_interleave(MXFP4_BLOCK, 1)
        return torch.cat([magnitudes, -magnitudes])[codes] * powers


def draw_weights(row: Row, outputs: int, inputs: int) -> Weights:
    """Of a size that keeps an input's variance."""
    experts, deviation = row["experts"], inputs**-0.5

    def random_bytes(low: int, high: int, width: int) -> torch.Tensor:
        return torch.randint(low, high, (experts, outputs, width), dtype=torch.uint8, device="cuda")

    if row.get("weights") == "mxfp4":
        exponent = E8M0_BIAS + math.floor(math.log2(deviation / E2M1_RMS))
        scales = random_bytes(exponent, exponent + 2, inputs // MXFP4_BLOCK)
        return Weights(random_bytes(0, 256, inputs // 2), scales)
    values = torch.empty(experts, outputs, inputs, dtype=dtype_of(row), device="cuda")
    if row.get("weights") == "fp8_block128":
        blocks = torch.rand(experts, outputs // FP8_BLOCK, inputs // FP8_BLOCK, device="cuda")
        return Weights(values.normal_().to(torch.float8_e4m3fn), (blocks + 0.5) * deviation)
    return Weights(values.normal_(std=deviation))


def draw_logits(tokens: int, experts: int, top_k: int, skewed: bool) -> torch.Tensor:
    """Kiln's own logits, or if skewed another draw from the same distribution."""
    uniform = partial(torch.rand, tokens, experts, generator=torch.Generator().manual_seed(0))
    logits = LOGIT_RANGE * (uniform() - 0.5)
    if not skewed:
        return logits
    # Half of a token's experts come from every tenth, where there are enough of those.
    is_hot = torch.arange(experts) % 10 == 0
    hot = ((top_k + torch.arange(tokens)[:, None] % 2) // 2).clamp(max=int(is_hot.sum()))
    ranks = (uniform() + 2 * ~is_hot).argsort().argsort()
    chosen = torch.where(is_hot, ranks < hot, ranks - is_hot.sum() < top_k - hot)
    return logits - LOGIT_RANGE * ~chosen


class Layer:
    """Softmax routing, and SwiGLU experts whose gate rows come before their up rows."""

    FIELDS = frozenset(
        {"tokens", "experts", "top_k", "hidden", "intermediate", "dtype", "weights"}
        | {"renormalize", "skewed"}
    )

    def __init__(self, row: Row) -> None:
        self.tokens: int = row["tokens"]
        self.experts: int = row["experts"]
        self.top_k: int = row["top_k"]
        self.hidden: int = row["hidden"]
        self.intermediate: int = row["intermediate"]
        self.renormalize: bool = row.get("renormalize", True)
        self.fp8 = row.get("weights") == "fp8_block128"
        self.mxfp4 = row.get("weights") == "mxfp4"
        if row.get("weights", "bf16") not in ("bf16", "fp16", "fp8_block128", "mxfp4"):
            raise ValueError(f"no peer takes {row['weights']} weights")

        self.x = torch.randn(self.tokens, self.hidden, dtype=dtype_of(row), device="cuda")
        self.gate_up = draw_weights(row, 2 * self.intermediate, self.hidden)
        self.down = draw_weights(row, self.hidden, self.intermediate)
        skewed = row.get("options", {}).get("skewed", False)
        self.host_logits = draw_logits(self.tokens, self.experts, self.top_k, skewed)
        self.logits = self.host_logits.cuda()

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.renormalize:
            chosen, ids = logits.topk(self.top_k, sorted=False)
            return chosen.softmax(-1), ids
        weights, ids = logits.softmax(-1).topk(self.top_k, sorted=False)
        return weights, ids

    def check(self, out: torch.Tensor) -> None:
        """Compares the first and last token with their experts applied one by one in float32."""
        for token in {0, self.tokens - 1}:
            weights, ids = self.route(self.host_logits[token])
            expected = torch.zeros(self.hidden, device="cuda")
            for weight, expert in zip(weights.tolist(), ids.tolist(), strict=True):
                gate, up = (self.gate_up.dequantised(expert) @ self.x[token].float()).chunk(2)
                expected += weight * (self.down.dequantised(expert) @ (silu(gate) * up))
            require_close(out[token], expected, FP8_TOLERANCE if self.fp8 else TOLERANCE)

"""cuBLAS, as torch.mm and torch._scaled_mm call it. It runs the product alone."""

from collections.abc import Iterator

import torch
from peer import Row, Setting, dtype_of, require_close

BLOCK = 128


def weight_rows(row: Row) -> int:
    halves = 2 if row.get("activation") == "swiglu" else 1
    return halves * row["outputs"] + row.get("router_outputs", 0)


def normal(*shape: int, dtype: torch.dtype, fan_in: int = 1) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=fan_in**-0.5)


def element_settings(row: Row) -> Iterator[Setting]:
    x = normal(row["tokens"], row["inputs"], dtype=dtype_of(row))
    weight = normal(weight_rows(row), row["inputs"], dtype=x.dtype, fan_in=row["inputs"])
    last = weight.float() @ x[-1].float()

    def check(out: torch.Tensor) -> None:
        require_close(out[-1], last)

    if row.get("out_dtype") == "fp32":
        yield Setting("cuBLAS", lambda: torch.mm(x, weight.T, out_dtype=torch.float32), check)
    else:
        yield Setting("cuBLAS", lambda: torch.mm(x, weight.T), check)


def fp8_settings(row: Row) -> Iterator[Setting]:
    # cuBLAS takes block scales only for multiples of 4 tokens.
    tokens = -(-row["tokens"] // 4) * 4
    inputs, rows = row["inputs"], weight_rows(row)
    x = (100 * normal(tokens, inputs, dtype=torch.float32)).clamp(-448, 448).to(torch.float8_e4m3fn)
    weight = (100 * normal(rows, inputs, dtype=torch.float32)).clamp(-448, 448).to(x.dtype)
    x_scales = torch.rand(inputs // BLOCK, tokens, device="cuda").T / 100
    weight_scales = torch.rand(-(-rows // BLOCK), inputs // BLOCK, device="cuda") / 100
    every_scale = weight_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    true_weight = weight.float() * every_scale[:rows]
    last = true_weight @ (x[-1].float() * x_scales[-1].repeat_interleave(BLOCK))

    def run() -> torch.Tensor:
        return torch._scaled_mm(x, weight.T, x_scales, weight_scales.T, out_dtype=dtype_of(row))

    yield Setting("cuBLAS", run, lambda out: require_close(out[-1], last))


def gemm_settings(row: Row) -> Iterator[Setting]:
    return fp8_settings(row) if row.get("weights") == "fp8_block128" else element_settings(row)

"""KDA with a bounded gate in flash-linear-attention, if that is installed."""

import importlib.util
import os
from collections.abc import Iterator
from functools import partial

import torch
from peer import Row, Setting, dtype_of, require_close
from torch.nn.functional import normalize

GATE_BOUND = 5.0
CHECKED_TOKENS = 64


class Batch:
    """Requests of one length, which spares the peer its ragged path."""

    def __init__(self, row: Row) -> None:
        (entry,) = row["batch"]
        requests, heads, dim = entry.get("count", 1), row["heads"], row["head_dim"]
        shape = (requests, entry["q"], heads, dim)
        self.q, self.k, self.v, self.gate = torch.randn(4, *shape, device="cuda").to(dtype_of(row))
        self.beta = torch.randn(shape[:-1], device="cuda").to(dtype_of(row))
        self.a_log = torch.empty(heads, device="cuda").uniform_(1, 16).log()
        self.gate_bias = torch.randn(heads, dim, device="cuda") * 2 - 3
        self.state = torch.randn(requests, heads, dim, dim, device="cuda") / 4

    def run(self, value_major: bool) -> torch.Tensor:
        from fla.ops.kda import chunk_kda, fused_recurrent_kda

        is_decode = self.q.shape[1] == 1
        kernel = fused_recurrent_kda if is_decode else partial(chunk_kda, safe_gate=True)
        with torch.inference_mode():
            out, _ = kernel(
                self.q,
                self.k,
                self.v,
                self.gate,
                self.beta,
                A_log=self.a_log,
                dt_bias=self.gate_bias.flatten(),
                initial_state=self.state,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
                use_gate_in_kernel=True,
                use_beta_sigmoid_in_kernel=True,
                lower_bound=-GATE_BOUND,
                state_v_first=value_major,
            )
        return out

    def check(self, value_major: bool, out: torch.Tensor) -> None:
        """Compares the first request's first tokens with the recurrence in float32."""
        state = self.state[0] if value_major else self.state[0].mT
        expected = []
        for token in range(min(CHECKED_TOKENS, out.shape[1])):
            q, k = (normalize(x[0, token].float(), dim=-1)[..., None] for x in (self.q, self.k))
            logits = self.a_log.exp()[:, None] * (self.gate[0, token] + self.gate_bias)
            state = state * (-GATE_BOUND * logits.sigmoid()).exp()[:, None]
            beta = self.beta[0, token].float().sigmoid()[:, None, None]
            state = state + beta * (self.v[0, token, ..., None] - state @ k) * k.mT
            expected.append((state @ q)[..., 0] * q.shape[1] ** -0.5)
        require_close(out[0, : len(expected)], torch.stack(expected))


def delta_rule_settings(row: Row) -> Iterator[Setting]:
    is_plain = set(row) <= {"name", "group", "dtype", "heads", "head_dim", "batch"}
    if not is_plain or importlib.util.find_spec("fla") is None:
        return
    # It would otherwise hand the call to other libraries.
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    batch = Batch(row)
    for value_major in (False, True):
        yield Setting("FLA", partial(batch.run, value_major), partial(batch.check, value_major))

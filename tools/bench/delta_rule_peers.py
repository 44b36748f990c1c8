"""KDA and Gated DeltaNet in flash-linear-attention, if that is installed."""

import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peer import Row, Setting, dtype_of, require_close
from torch import Tensor
from torch.nn.functional import normalize, rms_norm, silu, softplus

CHECKED_TOKENS = 64
NORM_EPS = 1e-6


class Batch:
    """Requests of one length, which spares the peer its ragged path."""

    def __init__(self, row: Row) -> None:
        (entry,) = row["batch"]
        tokens, dim = (entry.get("count", 1), entry["q"]), row["head_dim"]
        heads: int = row["heads"]
        value_heads: int = row.get("value_heads", heads)
        gates = (value_heads,) if row.get("decay") == "head" else (value_heads, dim)
        self.gate_bound = None if row.get("gate") == "softplus" else row.get("gate_bound", 5.0)
        self.out_norm, self.taps = row.get("out_norm"), row.get("conv_taps", 0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, device="cuda").to(dtype_of(row))

        self.qkv = [draw(*tokens, count, dim) for count in (heads, heads, value_heads)]
        self.gate, self.beta = draw(*tokens, *gates), draw(*tokens, value_heads)
        self.out_gate, self.norm_weight = draw(*tokens, value_heads, dim), 1 + draw(dim) / 4
        self.a_log = torch.empty(value_heads, device="cuda").uniform_(1, 16).log()
        self.gate_bias = torch.randn(gates, device="cuda") * 2 - 3
        self.state = torch.randn(tokens[0], value_heads, dim, dim, device="cuda") / 4
        # FLA convolves q, k and v apart. Its windows hold one input more than a token needs.
        self.conv_weights = [draw(x.shape[2] * dim, self.taps) / 2 for x in self.qkv]
        self.windows = [draw(tokens[0], *weight.shape) for weight in self.conv_weights]

    @torch.inference_mode()
    def run(self, value_major: bool, in_chunks: bool) -> tuple[Tensor, Tensor]:
        """The output and the final state. A decode also advances the windows."""
        from fla.modules.norm.fused_norm_gate import rms_norm_gated
        from fla.ops import gated_delta_rule, kda

        options: dict[str, Any] = {}
        if self.gate.dim() == 3:
            chunked = gated_delta_rule.chunk_gated_delta_rule
            recurrent = gated_delta_rule.fused_recurrent_gated_delta_rule
        else:
            chunked, recurrent = kda.chunk_kda, kda.fused_recurrent_kda
            if self.gate_bound is not None:
                options = {"lower_bound": -self.gate_bound, "safe_gate": True}
        out, state = (chunked if in_chunks else recurrent)(
            *(self._convolve(part) for part in range(3)),
            g=self.gate,
            beta=self.beta,
            A_log=self.a_log,
            dt_bias=self.gate_bias.flatten(),
            initial_state=self.state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_v_first=value_major,
            **options,
        )
        if self.out_norm:
            weight = self.norm_weight
            out = rms_norm_gated(out, self.out_gate, weight, None, self.out_norm, eps=NORM_EPS)
        return out, state

    def _convolve(self, part: int) -> Tensor:
        from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update

        x, weight, window = self.qkv[part], self.conv_weights[part], self.windows[part]
        if not self.taps:
            return x
        if x.shape[1] == 1:
            y, _ = causal_conv1d_update(x.flatten(1), window, weight=weight, activation="silu")
        else:
            y, _ = causal_conv1d(
                x.flatten(2),
                weight,
                initial_state=window,
                output_final_state=True,
                activation="silu",
            )
        return y.view(x.shape)

    def expected(self, value_major: bool) -> Tensor:
        """The first request's first outputs, by the recurrence in float32."""
        q, k, v = (self._leading_inputs(part) for part in range(3))
        q, k = (normalize(x, dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        logits = (self.gate[0, : len(v)] + self.gate_bias).reshape(*v.shape[:2], -1)
        rate = self.a_log.exp()[:, None]
        bound = self.gate_bound
        depths = rate * softplus(logits) if bound is None else bound * (rate * logits).sigmoid()
        betas = self.beta[0].float().sigmoid()[..., None, None]

        state = self.state[0] if value_major else self.state[0].mT
        out = torch.empty_like(v)
        for t in range(len(v)):
            state = state * (-depths[t, :, None]).exp()
            state = state + betas[t] * (v[t, ..., None] - state @ k[t, ..., None]) * k[t, :, None]
            out[t] = (state @ q[t, ..., None])[..., 0] * q.shape[2] ** -0.5
        if not self.out_norm:
            return out
        gate = self.out_gate[0, : len(v)].float()
        opening = silu(gate) if self.out_norm == "silu" else gate.sigmoid()
        return rms_norm(out, out.shape[2:], self.norm_weight.float(), NORM_EPS) * opening

    def _leading_inputs(self, part: int) -> Tensor:
        x = self.qkv[part][0, :CHECKED_TOKENS].float()
        if not self.taps:
            return x
        inputs = torch.cat([self.windows[part][0, :, 1:].T, x.flatten(1)])
        return silu((inputs.unfold(0, self.taps, 1) * self.conv_weights[part]).sum(-1)).view_as(x)


def _setting(batch: Batch, value_major: bool) -> Setting:
    expected = batch.expected(value_major)
    run = partial(batch.run, value_major, in_chunks=batch.beta.shape[1] > 1)
    return Setting(
        "FLA", lambda: run()[0], lambda out: require_close(out[0, : len(expected)], expected)
    )


def delta_rule_settings(row: Row) -> Iterator[Setting]:
    is_plain = len(row["batch"]) == 1 and "draft_tokens" not in row
    if not is_plain or importlib.util.find_spec("fla") is None:
        return
    # It would otherwise hand the call to other libraries.
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    batch = Batch(row)
    for value_major in (False, True):
        yield _setting(batch, value_major)

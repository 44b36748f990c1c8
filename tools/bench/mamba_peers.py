"""Mamba's scans and the short convolution, by vLLM's Triton kernels and mamba_ssm's CUDA scan.

Both packages are imported only when a row needs them. Each entry of a row's batch is a call of
its own, as vLLM runs decode steps and prompts.
"""

from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace

import torch
from peer import Row, Setting, dtype_of, require_close
from torch.nn.functional import rms_norm, silu, softplus

CHUNK_SIZES = (128, 256)
CHECKED_TOKENS = 8
NORM_EPS = 1e-5


def integers(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Batch:
    def __init__(self, row: Row) -> None:
        (entry,) = row["batch"]
        self.requests, self.length = entry.get("count", 1), entry["q"]
        self.tokens = self.requests * self.length
        self.dtype = dtype_of(row)
        self.starts = list(range(0, self.tokens + 1, self.length))
        # vLLM keeps slot 0 for padding.
        self.slots = integers(list(range(1, self.requests + 1)))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device="cuda")


class Scan(Batch):
    """Mamba-1 is held as one head, whose every channel has its own step and decays."""

    def __init__(self, row: Row) -> None:
        super().__init__(row)
        self.mamba1 = row["version"] == 1
        heads, dim = (1, row["channels"]) if self.mamba1 else (row["heads"], row["head_dim"])
        values, own = row["state_dim"], dim if self.mamba1 else 1
        self.x = self.normal(self.tokens, heads, dim)
        self.z = torch.randn_like(self.x) if row.get("gate") else None
        self.dt = self.normal(self.tokens, heads, own)
        self.b = self.normal(self.tokens, row.get("groups", 1), values)
        self.c = torch.randn_like(self.b)
        self.a = -1 - 15 * torch.rand(heads, own, values if self.mamba1 else 1, device="cuda")
        self.dt_bias = -7 + 4.6 * torch.rand(heads, own, device="cuda")
        self.skip = torch.rand(heads, own, device="cuda") - 0.5
        state_dtype = torch.float32 if row.get("state_dtype", "fp32") == "fp32" else self.dtype
        self.pool = (self.normal(self.requests + 1, heads, dim, values) / 4).to(state_dtype)
        self.initial = self.pool[1:].clone()
        self.out = torch.empty_like(self.x)
        self.norm_width = heads * dim // row["norm_groups"] if row.get("norm_groups") else None

    def check(self, out: torch.Tensor) -> None:
        """Compares the first tokens with the recurrence in float32."""
        state = self.initial[0].float()
        repeats = self.x.shape[1] // self.b.shape[1]
        for token in range(min(self.length, CHECKED_TOKENS)):
            b, c = (v[token].float().repeat_interleave(repeats, 0) for v in (self.b, self.c))
            step, x = softplus(self.dt[token] + self.dt_bias), self.x[token].float()
            state = (step[..., None] * self.a).exp() * state + (step * x)[..., None] * b[:, None]
            y = (state * c[:, None]).sum(-1) + self.skip * x
            if self.z is not None:
                y *= silu(self.z[token].float())
            if self.norm_width:
                y = rms_norm(y.view(-1, self.norm_width), [self.norm_width], eps=NORM_EPS)
            require_close(out[token].flatten(), y.flatten())

    def stepped(self) -> Setting:
        from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update

        shape = self.pool.shape[1:]
        inputs = self.x, self.dt.expand_as(self.x), self.a.expand(shape), self.b, self.c

        def run() -> torch.Tensor:
            selective_state_update(
                self.pool,
                *inputs,
                self.skip.expand(shape[:2]),
                self.dt_bias.expand(shape[:2]),
                z=self.z,
                dt_softplus=True,
                state_batch_indices=self.slots,
                out=self.out,
            )
            return self.out

        return Setting("vLLM", run, self.check)

    def chunked(self, chunk: int) -> Setting:
        """The initial states are gathered from the pool beforehand, outside the timing."""
        from vllm.model_executor.layers.mamba.ops import layernorm_gated, ssd_combined

        sizes = [min(chunk, self.length - first) for first in range(0, self.length, chunk)]
        requests = range(self.requests)
        metadata = (
            integers(self.starts),
            integers(list(accumulate(sizes * self.requests, initial=0))),
            integers([(request + 1) * len(sizes) - 1 for request in requests]),
            integers([request for request in requests for _ in sizes]),
        )
        norm_weight = torch.ones_like(self.x[0]).flatten()

        def run() -> torch.Tensor:
            ssd_combined.mamba_chunk_scan_combined_varlen(
                self.x,
                self.dt[..., 0],
                self.a[:, 0, 0],
                self.b,
                self.c,
                chunk,
                *metadata,
                self.out,
                D=self.skip[:, 0],
                z=None if self.norm_width else self.z,
                dt_bias=self.dt_bias[:, 0],
                initial_states=self.initial,
                dt_softplus=True,
                state_dtype=self.pool.dtype,
                final_states_out=self.pool,
                final_state_indices=self.slots,
            )
            if not self.norm_width:
                return self.out
            z = None if self.z is None else self.z.flatten(1)
            return layernorm_gated.rms_norm_gated(
                self.out.flatten(1), norm_weight, None, z, NORM_EPS, self.norm_width, False
            )

        return Setting("vLLM", run, self.check)

    def scanned(self) -> Setting:
        """It is given the channel-major tensors that it wants, and reads no initial state."""
        import selective_scan_cuda

        def channel_major(rows: torch.Tensor) -> torch.Tensor:
            return rows.view(self.requests, self.length, -1).transpose(1, 2).contiguous()

        self.initial.zero_()
        x, dt, b, c = map(channel_major, (self.x, self.dt, self.b, self.c))
        z = None if self.z is None else channel_major(self.z)

        def run() -> torch.Tensor:
            outputs = selective_scan_cuda.fwd(
                x, dt, self.a[0], b[:, None], c[:, None], self.skip[0], z, self.dt_bias[0], True
            )
            return outputs[0 if z is None else 2][0].T[:, None]

        return Setting("mamba_ssm", run, self.check)


class Convolution(Batch):
    def __init__(self, row: Row) -> None:
        super().__init__(row)
        channels, taps = row["channels"], row["taps"]
        self.x = self.normal(self.tokens, channels)
        self.weight, self.bias = self.normal(channels, taps) / 2, self.normal(channels) / 2
        self.pool = self.normal(self.requests + 1, taps - 1, channels).transpose(1, 2)
        self.initial = self.pool[1].clone()

    def check(self, out: torch.Tensor) -> None:
        tokens = min(self.length, CHECKED_TOKENS)
        inputs = torch.cat([self.initial, self.x[:tokens].T], 1).float()
        windows = inputs.unfold(1, self.weight.shape[1], 1)
        require_close(out[:tokens], silu((windows * self.weight[:, None]).sum(-1).T + self.bias))

    def stepped(self) -> Setting:
        from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

        out = torch.empty_like(self.x)

        def run() -> torch.Tensor:
            return causal_conv1d_update(
                self.x, self.pool, self.weight, self.bias, "silu", self.slots, out=out
            )

        return Setting("vLLM", run, self.check)

    def ragged(self) -> Setting:
        """The list of its blocks of eight tokens is made beforehand, as once for all layers."""
        from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn

        blocks = range(-(-self.length // 8))
        lists = {
            "batch_ptr": integers([request for request in range(self.requests) for _ in blocks]),
            "token_chunk_offset_ptr": integers(list(blocks) * self.requests),
        }
        unused = dict.fromkeys(("mlist", "mlist_len", "offsetlist"))
        metadata = SimpleNamespace(
            nums_dict={8: {"tot": self.requests * len(blocks), **lists, **unused}}, **lists
        )
        batch = integers(self.starts), self.slots, torch.ones_like(self.slots, dtype=torch.bool)

        def run() -> torch.Tensor:
            tensors = self.x.T, self.weight, self.bias, self.pool
            return causal_conv1d_fn(*tensors, *batch, metadata=metadata).T

        return Setting("vLLM", run, self.check)


def in_turn(parts: list[Setting]) -> Setting:
    outputs: list[torch.Tensor] = []

    def run() -> torch.Tensor:
        outputs[:] = [part.run() for part in parts]
        return outputs[-1]

    def check(_: torch.Tensor) -> None:
        for part, output in zip(parts, outputs, strict=True):
            part.check(output)

    return Setting(parts[-1].peer, run, check)


def entry_setting(row: Row, chunk: int) -> Setting:
    if row["op"] == "short_conv":
        convolution = Convolution(row)
        return convolution.stepped() if convolution.length == 1 else convolution.ragged()
    scan = Scan(row)
    if scan.length == 1:
        return scan.stepped()
    return scan.scanned() if scan.mamba1 else scan.chunked(chunk)


def mamba_settings(row: Row) -> Iterator[Setting]:
    is_chunked = row.get("version") == 2 and any(entry["q"] > 1 for entry in row["batch"])
    for chunk in CHUNK_SIZES if is_chunked else CHUNK_SIZES[:1]:
        yield in_turn([entry_setting({**row, "batch": [entry]}, chunk) for entry in row["batch"]])

"""kiln.torch's short_conv and mamba, as whole layers beside transformers' own in float32."""

import pytest
import torch
from transformers import Lfm2Config, Mamba2Config, MambaConfig
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

import kiln
import kiln.torch

HIDDEN = 128
SLOTS = (2, 0, 3)
LENGTHS = (330, 70, 5)
# The tokens of each request in successive runs: prompts, a mixed batch, and two decode steps.
RUNS = ((200, 67, 0), (128, 1, 3), (1, 1, 1), (1, 1, 1))
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3}


class Layer:
    """Runs a mixer's weights through Kiln, with the projections in float32."""

    def __init__(self, mixer, conv, dtype, device, *state_shape):
        self.mixer, self.conv, self.dtype = mixer.to(device).eval(), conv, dtype
        # A request's first run must not read its slot.
        shape = (4, conv.in_channels, conv.kernel_size[0] - 1)
        self.conv_state = torch.full(shape, torch.nan, dtype=dtype, device=device)
        self.state = torch.full((4, *state_shape), torch.nan, device=device)

    def convolve(self, x, batch, **fields):
        weight, bias = self.conv.weight[:, 0], self.conv.bias
        x = x.to(self.dtype)
        return kiln.torch.short_conv(x, weight, self.conv_state, conv_bias=bias, **batch, **fields)

    def scan(self, x, dt, b, c, z, batch, **rest):
        dt, b, c, z = (tensor.to(self.dtype) for tensor in (dt, b, c, z))
        a = -self.mixer.A_log.exp()
        y = kiln.torch.mamba(x, dt, a, b, c, self.state, z=z, skip=self.mixer.D, **batch, **rest)
        return self.mixer.out_proj(y.float())


def with_long_memory(mixer):
    """So that the state matters more than the skip term."""
    mixer.A_log.data.uniform_(-3, 1)
    mixer.D.data.uniform_(-0.1, 0.1)
    mixer.conv1d.weight.data.normal_(std=1)
    mixer.conv1d.bias.data.normal_(std=0.2)
    return mixer


class Mamba1(Layer):
    def __init__(self, dtype, device):
        mixer = with_long_memory(MambaMixer(MambaConfig(hidden_size=HIDDEN), 0))
        super().__init__(mixer, mixer.conv1d, dtype, device, 2 * HIDDEN, 16)

    def __call__(self, hidden, **batch):
        mixer = self.mixer
        x, z = mixer.in_proj(hidden).chunk(2, -1)
        x = self.convolve(x, batch)
        dt, b, c = mixer.x_proj(x.float()).split([mixer.time_step_rank, 16, 16], -1)
        return self.scan(x, dt @ mixer.dt_proj.weight.T, b, c, z, batch, dt_bias=mixer.dt_proj.bias)


class Mamba2(Layer):
    def __init__(self, dtype, device):
        config = Mamba2Config(hidden_size=HIDDEN, num_heads=4, n_groups=2, chunk_size=32)
        mixer = with_long_memory(Mamba2Mixer(config, 0))
        mixer.dt_bias.data.uniform_(-4, -1)
        mixer.norm.weight.data.uniform_(0.5, 1.5)
        super().__init__(mixer, mixer.conv1d, dtype, device, 4, 64, 128)

    def __call__(self, hidden, **batch):
        mixer, norm = self.mixer, self.mixer.norm
        z, xbc, dt = mixer.in_proj(hidden).split([256, 768, 4], -1)
        x, b, c = self.convolve(xbc, batch).chunk(3, -1)
        # Older releases of transformers normalise all groups together.
        groups = 256 // getattr(norm, "group_size", 256)
        normed = dict(norm_weight=norm.weight, norm_eps=norm.variance_epsilon, norm_groups=groups)
        return self.scan(x, dt, b, c, z, batch, dt_bias=mixer.dt_bias, **normed)


class Lfm2(Layer):
    def __init__(self, dtype, device):
        mixer = Lfm2ShortConv(Lfm2Config(hidden_size=HIDDEN), 0)
        super().__init__(mixer, mixer.conv, dtype, device)

    def __call__(self, hidden, **batch):
        b, c, x = self.mixer.in_proj(hidden).chunk(3, -1)
        return self.mixer.out_proj(c * self.convolve(b * x, batch, activation="none"))


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", [Mamba1, Mamba2, Lfm2])
@torch.no_grad()
def test_ragged_prompts_and_steps_equal_transformers_layer(kind, dtype, device):
    layer = kind(dtype, device)
    inputs = [torch.randn(length, HIDDEN, device=device) for length in LENGTHS]
    outputs = [torch.empty(0, HIDDEN, device=device) for _ in LENGTHS]
    for counts in RUNS:
        batch = {"state_slots": integers(SLOTS, device)}
        if set(counts) != {1}:
            batch["q_starts"] = integers((0, *counts), device).cumsum(0, dtype=torch.int32)
            batch["has_state"] = torch.tensor([len(done) > 0 for done in outputs], device=device)
        pieces = zip(inputs, outputs, counts, strict=True)
        hidden = torch.cat([rows[len(done) :][:count] for rows, done, count in pieces])
        new = layer(hidden, **batch).split(counts)
        outputs = [torch.cat(pair) for pair in zip(outputs, new, strict=True)]

    for rows, got in zip(inputs, outputs, strict=True):
        expected = layer.mixer(rows[None])[0]
        errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < TOLERANCES[dtype]
    assert layer.conv_state[1].isnan().all() and layer.state[1].isnan().all()


@pytest.mark.parametrize("kind", [Mamba1, Mamba2])
@torch.no_grad()
def test_a_compiled_layer_updates_its_pools_as_an_eager_one(kind, device):
    layer = kind(torch.bfloat16, device)
    hidden = torch.randn(40, HIDDEN, device=device)
    batch = {"q_starts": integers([0, 1, 40], device), "state_slots": integers([3, 1], device)}

    def two_runs(function):
        layer.conv_state.zero_()
        layer.state.zero_()
        return [function(hidden, **batch), function(hidden, **batch), layer.state.clone()]

    compiled = torch.compile(layer.__call__, backend="aot_eager", fullgraph=True)
    eager = two_runs(layer)
    assert not torch.equal(eager[0], eager[1])
    torch.testing.assert_close(two_runs(compiled), eager, rtol=0, atol=0)


def test_wrong_tensors_are_named(device):
    x = torch.zeros(2, 64, dtype=torch.bfloat16, device=device)
    state = torch.zeros(2, 64, 16, device=device)
    with pytest.raises(kiln.InvalidArgumentError, match=r"weight\[:, 0\]"):
        kiln.torch.short_conv(x, x.new_zeros(64, 1, 4), x.new_zeros(2, 64, 3))
    with pytest.raises(kiln.InvalidArgumentError, match="state and b have 2 and 2 axes"):
        kiln.torch.mamba(x, x, state[0], x, x, state[0])
    with pytest.raises(kiln.InvalidArgumentError, match="b has shape"):
        kiln.torch.mamba(x, x, state[0], x, x, state)

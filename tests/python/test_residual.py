"""The residual operations over several sublayers, against transformers' modules in float32."""

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

import kiln
import kiln.torch

HIDDEN = 512

# One count for each set of schedules.
each_bucket = pytest.mark.parametrize("tokens", [3, 70, 300])


@pytest.fixture(autouse=True)
def on_the_device(device):
    with device, torch.no_grad():
        yield


def elements(*shape):
    return torch.randn(shape).bfloat16()


def randomized(module):
    """With parameters that bfloat16 holds exactly."""
    for parameter in module.parameters():
        spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.5
        parameter.copy_((spread * torch.randn_like(parameter)).bfloat16())
    return module


def assert_rows_close(got, expected, tolerance=6e-3):
    expected = expected.view(got.shape)
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


@each_bucket
@pytest.mark.parametrize("single_pass", [False, True])
def test_mhc_is_deepseek_v4s(tokens, single_pass):
    config = deepseek.DeepseekV4Config(hidden_size=HIDDEN)
    streams = elements(tokens, 4, HIDDEN)
    post, comb = torch.empty(tokens, 4), torch.empty(tokens, 4, 4)
    pre = torch.rand(tokens, 4) if single_pass else None

    def folded(y):
        return post[..., None] * y[:, None] + comb.mT @ streams.float()

    for y in [None, elements(tokens, HIDDEN), elements(tokens, HIDDEN)]:
        connection = randomized(deepseek.DeepseekV4HyperConnection(config))
        norm = randomized(deepseek.DeepseekV4RMSNorm(HIDDEN))
        updated = streams.float() if y is None else folded(y)
        old_pre = pre.clone() if single_pass else None
        weights = (connection.fn, connection.scale, connection.base)
        options = {"pre": pre, "norm_weight": norm.weight.bfloat16(), "single_pass": single_pass}
        out = kiln.torch.mhc(streams, y, post, comb, *weights, **options)
        assert_rows_close(streams, updated)
        new_post, new_comb, mixed = connection(streams.float()[None])
        assert_rows_close(post, new_post, 1e-4)
        assert_rows_close(comb, new_comb, 1e-4)
        if single_pass:
            assert_rows_close((pre[..., None] * streams).sum(1), mixed, 1e-4)
            mixed = (old_pre[..., None] * streams).sum(1)
        assert_rows_close(out, norm(mixed))

    updated = folded(out)
    kiln.torch.mhc_update(streams, out, post, comb, single_pass=single_pass)
    assert_rows_close(streams, updated)


@each_bucket
def test_mhcs_head_is_deepseek_v4s(tokens):
    head = randomized(deepseek.DeepseekV4HyperHead(deepseek.DeepseekV4Config(hidden_size=HIDDEN)))
    streams = elements(tokens, 4, HIDDEN)
    out = kiln.torch.mhc(streams, None, None, None, head.hc_fn, head.hc_scale, head.hc_base)
    assert_rows_close(out, head(streams.float()[None]))


def test_mhcs_fp8_copy_is_its_output():
    out_fp8 = torch.empty(5, HIDDEN, dtype=torch.float8_e4m3fn)
    scales = torch.empty(HIDDEN // 128, 5).T
    cast = {"out_fp8": out_fp8, "out_scales": scales, "fp8_scales": "power_of_two"}
    streams, pre = elements(5, 4, HIDDEN), torch.rand(5, 4)
    out = kiln.torch.mhc(streams, None, None, None, pre=pre, single_pass=True, **cast)
    assert_rows_close(out, (pre[..., None] * streams).sum(1))
    assert_rows_close(out_fp8.float() * scales.repeat_interleave(128, 1), out.float(), 0.04)
    assert (scales.frexp().mantissa == 0.5).all()


@each_bucket
def test_hyper_connections_are_qwens(tokens):
    config = qwen.Qwen4ExpTextConfig(hidden_size=HIDDEN)
    streams, inject = elements(tokens, 4, HIDDEN), torch.empty(tokens, 4)
    for y in [None, elements(tokens, HIDDEN), elements(tokens, HIDDEN)]:
        module = randomized(qwen.Qwen4ExpTextGatedResidual(config))
        updated = streams.float() if y is None else streams + inject[..., None] * y[:, None]
        parts = [
            module.hc_norm,
            module.input_mix_weight_down,
            module.input_mix_weight_up,
            module.block_inject_weight,
        ]
        out = kiln.torch.hyper_connection(streams, y, inject, *(p.weight.bfloat16() for p in parts))
        assert_rows_close(streams, updated)
        mixed, _, new_inject = module(streams.float().flatten(1))
        assert_rows_close(out, mixed)
        assert_rows_close(inject, new_inject)

    updated = streams + inject[..., None] * out[:, None]
    kiln.torch.hyper_combine(streams, out, inject, rank=config.hc_lowrank)
    assert_rows_close(streams, updated)


@each_bucket
def test_attention_residuals_agree_with_and_without_summaries(tokens):
    rms_norm = torch.nn.functional.rms_norm
    blocks, queries = elements(tokens, 5, HIDDEN), torch.randn(3, HIDDEN) / HIDDEN**0.5
    summaries, lse = kiln.torch.attn_res_summary(blocks, queries)
    prefix, weight = elements(tokens, HIDDEN), elements(HIDDEN)
    for i, query in enumerate(queries):
        y = elements(tokens, HIDDEN)
        sources = torch.cat([blocks, (prefix + y if i else y)[:, None]], 1).float()
        shares = (rms_norm(sources, [HIDDEN], eps=1e-6) @ query).softmax(1)
        expected = rms_norm((shares[..., None] * sources).sum(1), [HIDDEN], weight.float(), 1e-6)
        out = kiln.torch.attn_res(
            prefix, y, query, blocks=blocks, norm_weight=weight, restart=i == 0
        )
        assert_rows_close(out, expected)
        summary = {"summary": summaries[:, i], "summary_lse": lse[:, i]}
        out = kiln.torch.attn_res(prefix, None, query, norm_weight=weight, **summary)
        assert_rows_close(out, expected)


# Each of these returns two sublayers' worth of runs, and the state that they update. `state[0]` is
# the residual, and every tensor has the tokens first.
def attn_res_layers(tokens):
    queries, weight = torch.randn(2, HIDDEN) / HIDDEN**0.5, elements(HIDDEN)

    def layers(sums, y):
        blocks, prefix = sums[:, :3], sums[:, 3]
        summaries, lse = kiln.torch.attn_res_summary(blocks, queries)
        y = kiln.torch.attn_res(prefix, y, queries[0], blocks=blocks, restart=True)
        summary = {"summary": summaries[:, 1], "summary_lse": lse[:, 1]}
        return kiln.torch.attn_res(prefix, y, queries[1], norm_weight=weight, out=y, **summary)

    return layers, [elements(tokens, 4, HIDDEN), elements(tokens, HIDDEN)]


def mhc_layers(tokens):
    weights = (torch.randn(24, 4 * HIDDEN) / HIDDEN**0.5, torch.rand(3), torch.randn(24))

    def layers(streams, y, post, comb):
        y = kiln.torch.mhc(streams, y, post, comb, *weights)
        y = kiln.torch.mhc(streams, y, post, comb, *weights, out=y)
        kiln.torch.mhc_update(streams, y, post, comb)
        return y

    coefficients = [torch.rand(tokens, 4), torch.rand(tokens, 4, 4)]
    return layers, [elements(tokens, 4, HIDDEN), elements(tokens, HIDDEN), *coefficients]


def hyper_connection_layers(tokens):
    flat = 4 * HIDDEN
    weights = [elements(*shape) / 16 for shape in [(flat,), (320, flat), (flat, 320), (4, flat)]]

    def layers(streams, y, inject):
        y = kiln.torch.hyper_connection(streams, y, inject, *weights)
        y = kiln.torch.hyper_connection(streams, y, inject, *weights, out=y)
        kiln.torch.hyper_combine(streams, y, inject, rank=320)
        return y

    return layers, [elements(tokens, 4, HIDDEN), elements(tokens, HIDDEN), torch.rand(tokens, 4)]


each_design = pytest.mark.parametrize(
    "design", [attn_res_layers, mhc_layers, hyper_connection_layers]
)


def outcome(layers, state):
    state = [tensor.clone() for tensor in state]
    return [layers(*state), *state]


@each_design
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_layers_update_their_state_as_eager_ones(design, backend):
    layers, state = design(20)
    torch.compiler.reset()
    compiled = torch.compile(layers, backend=backend, fullgraph=True)
    for tokens in [20, 7]:
        some = [tensor[:tokens] for tensor in state]
        eager = outcome(layers, some)
        assert not torch.equal(eager[1], some[0])
        torch.testing.assert_close(outcome(compiled, some), eager, rtol=0, atol=0)


@each_design
@each_bucket
def test_a_padding_tokens_nans_stay_in_its_rows(design, tokens):
    layers, state = design(tokens)
    clean = outcome(layers, state)
    for tensor in state:
        tensor[1] = torch.nan
    for got, expected in zip(outcome(layers, state), clean, strict=True):
        assert torch.equal(got[0], expected[0]) and torch.equal(got[2:], expected[2:])


@each_design
def test_a_gradient_is_refused(design):
    layers, (residual, y, *rest) = design(3)
    with torch.enable_grad():
        out = layers(residual, y.requires_grad_(), *rest)
        with pytest.raises(kiln.UnsupportedError, match="no backward pass"):
            out.sum().backward()


def test_wrong_tensors_are_named():
    streams, row, gates = elements(2, 4, HIDDEN), elements(2, HIDDEN), torch.zeros(2, 4)
    with pytest.raises(kiln.InvalidArgumentError, match=r"streams has 2 axes.*streams, hidden\]"):
        kiln.torch.hyper_combine(streams.flatten(1), row, gates, rank=320)
    with pytest.raises(kiln.UnsupportedError, match="streams"):
        kiln.torch.hyper_combine(streams[:, :2], row, gates, rank=320)
    with pytest.raises(kiln.InvalidArgumentError, match="comb is NULL"):
        kiln.torch.mhc_update(streams, row, gates, None)
    with pytest.raises(kiln.InvalidArgumentError, match="single_pass"):
        kiln.torch.mhc(streams, None, None, None, pre=gates)
    with pytest.raises(kiln.InvalidArgumentError, match="queries has 1 axes"):
        kiln.torch.attn_res_summary(streams, row[0].float())
    with pytest.raises(kiln.InvalidArgumentError, match="max_blocks"):
        kiln.torch.attn_res_summary(streams, row.float(), max_blocks=3)
    with pytest.raises(kiln.InvalidArgumentError, match="query has dtype"):
        kiln.torch.attn_res(row, None, row[0])

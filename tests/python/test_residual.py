"""The residual operations over several sublayers, against transformers' modules in float32."""

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

import kiln.torch

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("tokens", [3, 300])]

HIDDEN = 1024


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.device("cuda"), torch.no_grad():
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


@pytest.mark.parametrize("single_pass", [False, True])
def test_mhc_is_deepseek_v4s(tokens, single_pass):
    config = deepseek.DeepseekV4Config(hidden_size=HIDDEN)
    descriptor = kiln.torch.describe("mhc", hidden=HIDDEN, single_pass=single_pass)
    streams, out = elements(tokens, 4, HIDDEN), elements(tokens, HIDDEN)
    post, comb = torch.empty(tokens, 4), torch.empty(tokens, 4, 4)
    pre = torch.rand(tokens, 4) if single_pass else None
    for y in [None, elements(tokens, HIDDEN), elements(tokens, HIDDEN)]:
        connection = randomized(deepseek.DeepseekV4HyperConnection(config))
        norm = randomized(deepseek.DeepseekV4RMSNorm(HIDDEN))
        updated = streams.float()
        if y is not None:
            updated = post[..., None] * y[:, None] + comb.mT @ updated
        old_pre = pre.clone() if single_pass else None
        kiln.torch.run(
            descriptor,
            streams=streams,
            y=y,
            pre=pre,
            post=post,
            comb=comb,
            weight=connection.fn,
            scale=connection.scale,
            bias=connection.base,
            norm_weight=norm.weight.bfloat16(),
            out=out,
        )
        assert_rows_close(streams, updated)
        new_post, new_comb, mixed = connection(streams.float()[None])
        assert_rows_close(post, new_post, 1e-4)
        assert_rows_close(comb, new_comb, 1e-4)
        if single_pass:
            assert_rows_close((pre[..., None] * streams).sum(1), mixed, 1e-4)
            mixed = (old_pre[..., None] * streams).sum(1)
        assert_rows_close(out, norm(mixed))


def test_mhcs_head_is_deepseek_v4s(tokens):
    head = randomized(deepseek.DeepseekV4HyperHead(deepseek.DeepseekV4Config(hidden_size=HIDDEN)))
    streams, out = elements(tokens, 4, HIDDEN), elements(tokens, HIDDEN)
    kiln.torch.run(
        {"op": "mhc", "hidden": HIDDEN},
        streams=streams,
        weight=head.hc_fn,
        scale=head.hc_scale,
        bias=head.hc_base,
        out=out,
    )
    assert_rows_close(out, head(streams.float()[None]))


def test_hyper_connections_are_qwens(tokens):
    config = qwen.Qwen4ExpTextConfig(hidden_size=HIDDEN)
    descriptor = kiln.torch.describe("hyper_connection", hidden=HIDDEN, rank=config.hc_lowrank)
    streams, out = elements(tokens, 4, HIDDEN), elements(tokens, HIDDEN)
    inject = torch.empty(tokens, 4)
    for y in [None, elements(tokens, HIDDEN), elements(tokens, HIDDEN)]:
        module = randomized(qwen.Qwen4ExpTextGatedResidual(config))
        updated = streams.float() if y is None else streams + inject[..., None] * y[:, None]
        kiln.torch.run(
            descriptor,
            streams=streams,
            y=y,
            inject=inject,
            out=out,
            norm_weight=module.hc_norm.weight.bfloat16(),
            down_weight=module.input_mix_weight_down.weight.bfloat16(),
            up_weight=module.input_mix_weight_up.weight.bfloat16(),
            inject_weight=module.block_inject_weight.weight.bfloat16(),
        )
        assert_rows_close(streams, updated)
        mixed, _, new_inject = module(streams.float().flatten(1))
        assert_rows_close(out, mixed)
        assert_rows_close(inject, new_inject)


def test_attention_residuals_agree_with_and_without_summaries(tokens):
    rms_norm = torch.nn.functional.rms_norm
    blocks, queries = elements(tokens, 5, HIDDEN), torch.randn(3, HIDDEN) / HIDDEN**0.5
    summaries, lse = elements(tokens, 3, HIDDEN), torch.empty(tokens, 3)
    kiln.torch.run(
        {"op": "attn_res_summary", "hidden": HIDDEN},
        blocks=blocks,
        queries=queries,
        summaries=summaries,
        lse=lse,
    )

    @torch.compile(fullgraph=True, backend="aot_eager")
    def merge(**arguments):
        out = torch.empty_like(arguments["prefix"])
        kiln.torch.run({"op": "attn_res", "hidden": HIDDEN}, out=out, **arguments)
        return out

    prefix, weight = elements(tokens, HIDDEN), elements(HIDDEN)
    for i, query in enumerate(queries):
        y = elements(tokens, HIDDEN)
        sources = torch.cat([blocks, (prefix + y if i else y)[:, None]], 1).float()
        shares = (rms_norm(sources, [HIDDEN], eps=1e-6) @ query).softmax(1)
        expected = rms_norm((shares[..., None] * sources).sum(1), [HIDDEN], weight.float(), 1e-6)
        shared = {"prefix": prefix, "query": query, "norm_weight": weight}
        assert_rows_close(merge(y=y, restart=int(i == 0), blocks=blocks, **shared), expected)
        assert_rows_close(merge(summary=summaries[:, i], summary_lse=lse[:, i], **shared), expected)

"""The residual operations over several sublayers, against PyTorch in float32."""

import pytest
import torch

import kiln.torch

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("tokens", [3, 300])]

HIDDEN = 1024


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.device("cuda"), torch.no_grad():
        yield


def elements(*shape):
    return torch.randn(shape).bfloat16()


def assert_rows_close(got, expected, tolerance=6e-3):
    expected = expected.view(got.shape)
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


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

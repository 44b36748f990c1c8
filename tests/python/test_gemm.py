"""kiln.torch.gemm against PyTorch's and transformers' layers."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

import kiln
import kiln.torch

BLOCK = 128


def normal(device, *shape, dtype=torch.bfloat16, fan_in=1):
    return (torch.randn(shape) * fan_in**-0.5).to(device, dtype)


def assert_rows_close(got, expected, tolerance):
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() <= tolerance


def quantize(values, row_block):
    """E4M3 codes, a scale for each `row_block` rows of 128 columns, and the values they mean."""
    blocks = values.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, row_block))
    scales = blocks.abs().amax((1, 3), keepdim=True) * (1 / 448)
    codes = (blocks * scales.reciprocal()).to(torch.float8_e4m3fn)
    return codes.view(values.shape), scales[:, 0, :, 0], (codes.float() * scales).view(values.shape)


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_an_mlp_with_its_residual(device, compiled):
    config = modeling_llama.LlamaConfig(
        hidden_size=256, intermediate_size=520, num_attention_heads=4, mlp_bias=True
    )
    mlp = modeling_llama.LlamaMLP(config).to(device, torch.bfloat16)
    gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    gate_up_bias = torch.cat([mlp.gate_proj.bias, mlp.up_proj.bias])
    down, down_bias = mlp.down_proj.weight.clone(), mlp.down_proj.bias.clone()

    def layer(x, residual):
        inner = kiln.torch.gemm(x, gate_up, gate_up_bias, activation="swiglu")
        return kiln.torch.gemm(inner, down, down_bias, residual=residual)

    x, residual = normal(device, 37, 256), normal(device, 37, 256, fan_in=100)
    got = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(
        x, residual
    )
    assert_rows_close(got, mlp.float()(x.float()) + residual, 8e-3)


def test_a_rows_bits_do_not_depend_on_its_batch(device):
    x, weight = normal(device, 2100, 2048), normal(device, 256, 2048, fan_in=2048)
    whole = kiln.torch.gemm(x, weight, out_dtype=torch.float32)
    assert_rows_close(whole, (x.double() @ weight.double().T).float(), 1e-4)
    for tokens in (1, 9, 17, 33, 65, 129, 257, 513, 1025):
        part = kiln.torch.gemm(x[-tokens:], weight, out_dtype=torch.float32)
        assert torch.equal(part, whole[-tokens:])


def test_the_latent_projection_and_the_router_feed_a_moe(device):
    x, weight = normal(device, 19, 512), normal(device, 256 + 32, 512, fan_in=512)
    latent, logits = kiln.torch.gemm_with_router(x, weight, router_outputs=32)
    expected = x.float() @ weight.float().T
    assert (latent.dtype, logits.dtype) == (torch.bfloat16, torch.float32)
    assert_rows_close(latent, expected[:, :256], 4e-3)
    assert_rows_close(logits, expected[:, 256:], 1e-4)
    assert torch.equal(logits.topk(4).indices, expected[:, 256:].topk(4).indices)


def test_fp8_blocks_with_an_input_of_either_form(device):
    # Blocks of very different sizes, which one scale for a row would flush to zero.
    sizes = (1e3 ** torch.arange(3.0, device=device)).repeat_interleave(BLOCK)
    x = (normal(device, 21, 384) * sizes).bfloat16()
    weight, weight_scales, true_weight = quantize(normal(device, 512, 384, fan_in=384) / sizes, 128)
    codes, x_scales, true_x = quantize(x, 1)
    gate, up = (true_x @ true_weight.T).chunk(2, 1)

    options = {"weight_scales": weight_scales, "activation": "silu(gate) * up"}
    given = kiln.torch.gemm(codes, weight, x_scales=x_scales, **options)
    assert_rows_close(given, F.silu(gate) * up, 8e-3)
    tolerance = 8e-3 if device.type == "cuda" else 8e-2
    assert_rows_close(kiln.torch.gemm(x, weight, **options), F.silu(gate) * up, tolerance)


def test_mistakes_are_named(device):
    x, weight = normal(device, 3, 256), normal(device, 288, 256)
    with pytest.raises(kiln.InvalidArgumentError, match="3 and 2 axes"):
        kiln.torch.gemm(x[None], weight)
    with pytest.raises(kiln.UnsupportedError, match="outputs"):
        kiln.torch.gemm(x, weight[:100])
    with pytest.raises(kiln.InvalidArgumentError, match="router_outputs is 288"):
        kiln.torch.gemm_with_router(x, weight, router_outputs=288)
    with pytest.raises(kiln.UnsupportedError, match="float32"):
        kiln.torch.gemm(x.float(), weight.float())


def test_a_gradient_is_refused(device):
    weight = normal(device, 256, 2048).requires_grad_()
    out = kiln.torch.gemm(normal(device, 3, 2048), weight, out_dtype=torch.float32)
    with pytest.raises(kiln.UnsupportedError, match="backward"):
        out.sum().backward()

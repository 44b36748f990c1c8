#!/usr/bin/env python3
"""Compares Kiln's delta rule with transformers' own layers, which run whole and in float32.

Kiln gets each layer's projections, and serves them as an engine would: a prompt in two pieces, some
decodes, then speculative steps whose rejected drafts are noise. It needs a GPU and Kiln's package.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import kiln.torch

HIDDEN, HEAD_DIM, DRAFTS = 256, 128, 3
PIECES = (300, 77, 1, 1, 1)
ACCEPTED = (2, 0, 3, 1)  # of each speculative step's drafts
TOKENS = sum(PIECES) + sum(1 + accepted for accepted in ACCEPTED)
TOLERANCE = 2e-2  # relative L2, of each token


@dataclass
class Inputs:
    """What a layer hands to its delta rule."""

    per_token: dict[str, Tensor]
    weights: dict[str, Any]
    fields: dict[str, Any]
    out_projection: nn.Module


def by_head(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD_DIM))


def kda_inputs(layer: Any, x: Tensor) -> Inputs:
    forget = layer.forget_gate
    lower_bound = getattr(forget, "safe_gate_lower_bound", None)
    return Inputs(
        {
            "q": by_head(layer.q_proj(x)),
            "k": by_head(layer.k_proj(x)),
            "v": by_head(layer.v_proj(x)),
            "gate": by_head(forget.f_b_proj(forget.f_a_proj(x))),
            "beta": layer.b_proj(x),
            "out_gate": by_head(layer.g_b_proj(layer.g_a_proj(x))),
        },
        {
            "a_log": forget.A_log.flatten(),
            "gate_bias": by_head(forget.dt_bias),
            "conv_weight": layer.conv1d.weight[:, 0].bfloat16(),
            "norm_weight": layer.o_norm.weight.bfloat16(),
        },
        {"gate_bound": lower_bound and -lower_bound, "out_norm": "sigmoid"},
        layer.o_proj,
    )


def gated_delta_net_inputs(layer: Any, x: Tensor) -> Inputs:
    q, k, v = layer.in_proj_qkv(x).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    return Inputs(
        {
            "q": by_head(q),
            "k": by_head(k),
            "v": by_head(v),
            "gate": layer.in_proj_a(x),
            "beta": layer.in_proj_b(x),
            "out_gate": by_head(layer.in_proj_z(x)),
        },
        {
            "a_log": layer.A_log,
            "gate_bias": layer.dt_bias,
            "conv_weight": layer.conv1d.weight[:, 0].bfloat16(),
            "norm_weight": layer.norm.weight.bfloat16(),
        },
        {"out_norm": "silu"},
        layer.out_proj,
    )


def with_random_weights(layer: nn.Module) -> nn.Module:
    """The projections also round their results to bf16, so that both sides see the same inputs."""
    for name, parameter in layer.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(0.25, 8).log_()
        elif name.endswith("dt_bias"):
            parameter.normal_(-3, 2)
        else:
            parameter.normal_(1 if "norm" in name else 0, parameter.shape[-1] ** -0.5)
        parameter.copy_(parameter.bfloat16())
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda _module, _inputs, out: out.bfloat16().float())
    return layer


def steps() -> Iterator[tuple[int, int]]:
    """Each step's true tokens, and its drafts."""
    yield from ((length, 0) for length in PIECES)
    yield from ((1 + accepted, DRAFTS) for accepted in ACCEPTED)


def serve(inputs: Inputs, norm_eps: float) -> Tensor:
    device = inputs.per_token["v"].device

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def pool(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((2, *shape), torch.nan, dtype=dtype, device=device)

    heads = inputs.per_token["v"].shape[1]
    channels, taps = inputs.weights["conv_weight"].shape
    pools: dict[str, Any] = {
        "state": pool(heads, HEAD_DIM, HEAD_DIM),
        "conv_state": pool(channels, taps - 1 + DRAFTS, dtype=torch.bfloat16),
        "drafts": pool(DRAFTS, heads, 3 * HEAD_DIM),
    }
    outputs, first, accepted = [], 0, 0
    for true_tokens, drafts in steps():
        length = max(true_tokens, 1 + drafts)
        tokens: dict[str, Any] = {}
        for name, whole in inputs.per_token.items():
            noise = torch.randn_like(whole[: length - true_tokens])
            tokens[name] = torch.cat([whole[first : first + true_tokens], noise]).bfloat16()
        out = kiln.torch.delta_rule(
            **tokens,
            **inputs.weights,
            **pools,
            **inputs.fields,
            norm_eps=norm_eps,
            q_starts=integers(0, length),
            state_slots=integers(1),
            has_state=torch.tensor([first > 0], device=device),
            draft_lens=integers(drafts),
            accepted_lens=integers(accepted),
        )
        outputs.append(out[:true_tokens])
        first += true_tokens
        accepted = true_tokens - 1 if drafts else 0
    return inputs.out_projection(torch.cat(outputs).flatten(1).float())


@torch.no_grad()
def main(device: torch.device) -> int:
    torch.manual_seed(0)
    kda_sizes = {"hidden_size": HIDDEN, "linear_num_heads": 4, "linear_head_dim": HEAD_DIM}
    qwen_sizes = {"hidden_size": HIDDEN, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layers = [
        (kimi.KimiLinearDeltaAttention(kimi.KimiLinearConfig(**kda_sizes), 0), kda_inputs),
        (glm.Glm5NextTextLinearAttention(glm.Glm5NextTextConfig(**kda_sizes), 0), kda_inputs),
        (
            qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(**qwen_sizes), 0),
            gated_delta_net_inputs,
        ),
    ]
    x = torch.randn(TOKENS, HIDDEN, device=device)
    passed = True
    for layer, inputs_of in layers:
        expected = with_random_weights(layer).to(device)(x[None])[0]
        got = serve(inputs_of(layer, x), layer.layer_norm_epsilon)
        errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
        print(f"{type(layer).__name__}: mean error {errors.mean():.2e}, worst {errors.max():.2e}")
        passed &= bool(errors.max() <= TOLERANCE)
    return 0 if passed else 1


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    sys.exit(main(torch.device("cuda")))

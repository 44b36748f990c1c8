"""MLA with its ends, in place of the middle of transformers' DeepSeek-V4 attention layer."""

import pytest
import torch
from transformers import AttentionInterface
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import kiln.torch

TOKENS, HEADS, WINDOW, TOP_K = 600, 16, 128, 64
LATENT, ROW, PAGE = 448, 512, 64
KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def run_layer(kind, device):
    """What a float32 layer passes between its query and output projections."""
    seen = {}

    def attend(module, query, key, value, mask, **options):
        seen.update(entries=key[0, 0], visible=mask[0, 0] == 0)
        return v4.eager_attention_forward(module, query, key, value, mask, **options)

    AttentionInterface.register("recording", attend)
    config = v4.DeepseekV4Config(
        hidden_size=256,
        num_hidden_layers=1,
        layer_types=[kind],
        num_attention_heads=HEADS,
        q_lora_rank=128,
        o_lora_rank=32,
        index_n_heads=4,
        index_topk=TOP_K,
        attn_implementation="recording",
    )
    layer = v4.DeepseekV4Attention(config, 0).to(device)
    for name, parameter in layer.named_parameters():
        if "norm" not in name:
            parameter.normal_(std=3 if name == "sinks" else 0.2)
    layer.q_b_proj.register_forward_hook(lambda _, __, out: seen.update(q=out[0]))
    layer.o_a_proj.register_forward_pre_hook(lambda _, given: seen.update(out=given[0][0]))

    x = torch.randn(1, TOKENS, config.hidden_size, device=device)
    positions = torch.arange(TOKENS, device=device)
    rotary = v4.DeepseekV4RotaryEmbedding(config).to(device)
    angles = {name: rotary(x, positions[None], name) for name in ("main", "compress")}
    distance = positions[:, None] - positions
    mask = torch.where((distance >= 0) & (distance < WINDOW), 0, -torch.inf)
    layer(
        x,
        position_embeddings=angles,
        position_ids=positions[None],
        attention_mask=mask[None, None],
    )
    cos_sin = torch.cat(angles[layer.rope_layer_type], -1)[0]
    return layer, seen | {"positions": positions, "cos_sin": cos_sin}


def listed(visible, length):
    """Each row's visible columns, then -1."""
    flags, columns = visible.int().sort(descending=True, stable=True)
    return torch.where(flags == 1, columns, -1)[:, :length].int().contiguous()


def cache_of(entries, fp8):
    """The latent part, the rope part and the scales of a paged cache that `append` has filled."""
    pages = -(-len(entries) // PAGE)
    if fp8:
        memory = entries.new_full((pages, PAGE * 584), 255, dtype=torch.uint8)
        rows = memory[:, : PAGE * 576].unflatten(1, (PAGE, 576))
        latent = rows[..., :LATENT].view(torch.float8_e4m3fn)
        rope = rows[..., LATENT:].view(torch.bfloat16)
        scale = memory[:, PAGE * 576 :].unflatten(1, (PAGE, 8))
    else:
        rows = entries.new_full((pages, PAGE, ROW), torch.nan, dtype=torch.bfloat16)
        latent, rope, scale = rows[..., :LATENT], rows[..., LATENT:], None
    new = entries.bfloat16()[:, None]
    kiln.torch.append(
        new[..., LATENT:],
        new[..., :LATENT],
        rope[:, :, None],
        latent[:, :, None],
        torch.arange(len(entries), device=entries.device),
        v_scale=scale,
        kv_scales="group" if fp8 else None,
    )
    return latent, rope, scale


def run_kiln(layer, seen, fp8_cache, fp8_out):
    entries, visible = seen["entries"], seen["visible"]
    q = seen["q"].view(TOKENS, HEADS, ROW).bfloat16()
    recent = (*cache_of(entries[:TOKENS], fp8_cache), listed(visible[:, :TOKENS], WINDOW))
    names = ("kv_latent", "kv_rope", "kv_scale", "indices")
    if layer.compressor is None:
        fields, keys = {}, dict(zip(names, recent, strict=True))
    else:
        chosen = (*cache_of(entries[TOKENS:], fp8_cache), listed(visible[:, TOKENS:], TOP_K))
        names += ("extra_latent", "extra_rope", "extra_scale", "extra_indices")
        keys = dict(zip(names, chosen + recent, strict=True))
        keys["top_k_lens"] = visible[:, TOKENS:].sum(1).int()
        fields = {"extra_top_k": WINDOW, "top_k_lens": True}
    out = torch.empty_like(q, dtype=torch.float8_e4m3fn if fp8_out else q.dtype)
    out_scale = q.new_empty((TOKENS, HEADS, 16), dtype=torch.float8_e8m0fnu) if fp8_out else None
    descriptor = kiln.torch.describe(
        "mla",
        q_heads=HEADS,
        latent_dim=LATENT,
        top_k=keys["indices"].shape[1],
        page_size=PAGE,
        kv_dtype=keys["kv_latent"].dtype,
        kv_scales="group" if fp8_cache else None,
        sinks=True,
        q_norm=True,
        rotate_q=True,
        unrotate_out=True,
        out_dtype=out.dtype,
        **fields,
    )
    kiln.torch.run(
        descriptor,
        q_latent=q[..., :LATENT],
        q_rope=q[..., LATENT:],
        out=out,
        out_scale=out_scale,
        scale=layer.scaling,
        sinks=layer.sinks.data,
        positions=seen["positions"],
        cos_sin=seen["cos_sin"],
        q_norm_eps=layer.config.rms_norm_eps,
        **keys,
    )
    return out.float() * out_scale.float().repeat_interleave(32, -1) if fp8_out else out.float()


# E4M3 rounds by 2.7% on average. In a cache, that also moves the logits.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fp8_cache", "fp8_out", "tolerance"),
    [(False, False, 0.015), (False, True, 0.04), (True, True, 0.1)],
)
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_layers_middle_is_one_run(device, kind, fp8_cache, fp8_out, tolerance):
    layer, seen = run_layer(kind, device)
    got = run_kiln(layer, seen, fp8_cache, fp8_out)
    expected = seen["out"].reshape(TOKENS, HEADS, ROW)
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance

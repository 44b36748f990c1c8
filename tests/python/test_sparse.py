"""Indexer, top-k and sparse attention in a chain, beside transformers' own layers."""

import math

import pytest
import torch
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as minimax
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

import kiln
import kiln.torch

HIDDEN = 128
PAGE_SIZE = 16


class Batch:
    """Requests that are all parts of one sequence, whose pages they share."""

    def __init__(self, length, phase, device):
        prefill = [(length // 2, length // 2), (1, 7), (length // 2, length)]
        decode = [(1, kv_len) for kv_len in (1, 3, 4, 130, length - 2, length - 1, length)]
        q_lens, kv_lens = zip(*(prefill if phase == "prefill" else decode), strict=True)
        ranges = [torch.arange(kv - q, kv) for q, kv in zip(q_lens, kv_lens, strict=True)]
        self.positions = torch.cat(ranges).to(device)
        self.pages = torch.randperm(-(-length // PAGE_SIZE), device=device)
        self.arguments = {
            "q_starts": torch.tensor([0, *q_lens], device=device).cumsum(0).int(),
            "kv_lens": torch.tensor(kv_lens, device=device).int(),
            "block_table": self.pages.int().repeat(len(q_lens), 1),
        }

    def cache(self, rows, page_size=PAGE_SIZE):
        shape = (len(self.pages), page_size, *rows.shape[1:])
        cache = rows.new_full(shape, math.nan)
        keys = torch.arange(len(rows), device=rows.device)
        cache[self.pages[keys // page_size], keys % page_size] = rows
        return cache


class Layer:
    """One pass of a transformers attention layer, and what its attention took and gave."""

    def __init__(self, modeling, module, length, device, monkeypatch):
        self.module = module.to(device, torch.bfloat16)
        self.x = torch.randn(1, length, HIDDEN, dtype=torch.bfloat16, device=device)
        positions = torch.arange(length, device=device)
        frequencies = 1e4 ** -torch.linspace(0, 1, 32, device=device)
        angles = positions[None, :, None] * frequencies.repeat(2)
        self.rope = (angles.cos().bfloat16(), angles.sin().bfloat16())
        causal = torch.full((1, 1, length, length), -math.inf, device=device).triu(1).bfloat16()
        eager = modeling.eager_attention_forward

        def record(module, q, k, v, mask, **options):
            self.q, self.k, self.v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
            self.seen = (mask[0] == 0).transpose(0, 1)  # [tokens, heads, keys]
            out, weights = eager(module, q.float(), k.float(), v.float(), mask.float(), **options)
            self.out = out[0]
            return out.bfloat16(), weights

        monkeypatch.setattr(modeling, "eager_attention_forward", record)
        module.config._attn_implementation = "eager"
        module.eval()(self.x, self.rope, causal, position_ids=positions[None])

    def check(self, batch, scores, lens, columns, column_keys, out):
        """Of two columns that all but tie, either may be chosen. Other outputs must agree."""
        heads = columns.shape[1]
        theirs = self.seen[batch.positions][:, :: self.seen.shape[1] // heads, ::column_keys]
        numbers = torch.arange(theirs.shape[2], device=out.device)
        ours = (columns[..., None] == numbers).any(2)
        ours &= numbers * column_keys <= batch.positions[:, None, None]
        scores = scores[..., : len(numbers)].where(numbers < lens[:, None, None], math.nan)
        our_scores, their_scores = (
            scores.where(x, -math.inf).sort().values for x in (ours, theirs)
        )
        torch.testing.assert_close(our_scores, their_scores, rtol=1e-4, atol=1e-4)

        same = (ours == theirs).flatten(1).all(1)
        assert same.float().mean() > 0.85
        expected = self.out[batch.positions]
        errors = (out - expected).norm(dim=2) / expected.norm(dim=2)
        assert errors[same].max() < 1.5e-2


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_deepseek(phase, device, monkeypatch):
    length, top_k, heads = 400, 96, 16
    config = deepseek.DeepseekV32Config(
        hidden_size=HIDDEN,
        q_lora_rank=64,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        index_topk=top_k,
    )
    layer = Layer(deepseek, deepseek.DeepseekV32Attention(config, 0), length, device, monkeypatch)
    module, indexer, batch = layer.module, layer.module.indexer, Batch(length, phase, device)
    q = indexer.wq_b(module.q_a_layernorm(module.q_a_proj(layer.x))).view(1, length, -1, 128)
    k = indexer.k_norm(indexer.wk(layer.x))[:, :, None]
    q[..., :64], k[..., :64] = deepseek.apply_rotary_pos_emb(
        q[..., :64], k[..., :64], *layer.rope, 2
    )
    weights = indexer.weights_proj(layer.x)[0, batch.positions].float() / math.sqrt(64 * 128)
    scores, lens = kiln.torch.index_scores(
        q[0, batch.positions], batch.cache(k[0, :, 0]), weights=weights, **batch.arguments
    )
    table = {name: batch.arguments[name] for name in ("q_starts", "block_table")}
    slots = kiln.torch.top_k(scores, lens, k=top_k, page_size=PAGE_SIZE, **table)

    to_keys, to_values = module.kv_b_proj.weight.view(heads, 256, 512).float().split(128, 1)
    q_plain, q_rope = layer.q[batch.positions].split([128, 64], 2)
    q_latent = torch.einsum("thd,hdc->thc", q_plain.float(), to_keys).bfloat16().contiguous()
    out = torch.empty_like(q_latent)
    kiln.torch.run(
        kiln.torch.describe("mla", q_heads=heads, top_k=top_k, page_size=PAGE_SIZE),
        q_latent=q_latent,
        q_rope=q_rope,
        kv_latent=batch.cache(
            module.kv_a_layernorm(module.kv_a_proj_with_mqa(layer.x)[0, :, :512])
        ),
        kv_rope=batch.cache(layer.k[:, 0, 128:]),
        indices=slots[:, 0],
        out=out,
        scale=module.scaling,
    )
    out = torch.einsum("thc,hdc->thd", out.float(), to_values)
    layer.check(batch, scores, lens, kiln.torch.top_k(scores, lens, k=top_k), 1, out)


def attend_blocks(op, layer, batch, blocks, **fields):
    q = layer.q[batch.positions]
    kv_heads = layer.k.shape[1]
    sizes = {"q_heads": q.shape[1], "kv_heads": kv_heads, "head_dim": q.shape[2]}
    if op == "sparse_prefill":
        sizes["top_k"] = blocks.shape[2]
    out = torch.empty_like(q)
    kiln.torch.run(
        kiln.torch.describe(op, page_size=PAGE_SIZE, **sizes, **fields),
        q=q,
        k=batch.cache(layer.k),
        v=batch.cache(layer.v),
        out=out,
        selected_blocks=blocks.expand(-1, kv_heads, -1),
        **batch.arguments,
    )
    return out


@pytest.mark.parametrize("op", ["attention", "sparse_prefill"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_qwen(op, phase, device, monkeypatch):
    length = 300
    config = qwen.Qwen4ExpTextConfig(
        hidden_size=HIDDEN,
        num_attention_heads=24,
        num_key_value_heads=2,
        head_dim=256,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=64,
        indexer_compress_ratio=4,
        partial_rotary_factor=0.25,
    )
    layer = Layer(qwen, qwen.Qwen4ExpTextAttention(config, 0), length, device, monkeypatch)
    indexer, batch = layer.module.indexer, Batch(length, phase, device)
    cos, sin = layer.rope
    q, k = indexer.index_qk_proj(layer.x).view(1, length, 5, 128).split([4, 1], 2)
    q = qwen.apply_rotary_pos_emb(indexer.q_layernorm(q), None, cos, sin, 2)
    k = indexer.k_layernorm(k.reshape(1, -1, 4, 128).float().mean(2, keepdim=True).bfloat16())
    k = qwen.apply_rotary_pos_emb(k, None, cos[:, ::4], sin[:, ::4], 2)
    scores, lens = kiln.torch.index_scores(
        q[0, batch.positions],
        batch.cache(k[0, :, 0], PAGE_SIZE // 4),
        key_tokens=4,
        open_block=True,
        **batch.arguments,
    )
    blocks = kiln.torch.top_k(scores, lens, k=64 // 4 + 1)
    out = attend_blocks(op, layer, batch, blocks, sparse_block=4)
    layer.check(batch, scores, lens, blocks, 4, out)


@pytest.mark.parametrize("op", ["attention", "sparse_prefill"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_minimax(op, phase, device, monkeypatch):
    length, top_k = 900, 3
    config = minimax.MiniMaxM3VLTextConfig(
        hidden_size=HIDDEN,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=128,
        num_hidden_layers=1,
        layer_types=["minimax_m3_sparse"],
        index_topk_blocks=top_k,
    )
    layer = Layer(minimax, minimax.MiniMaxM3VLAttention(config, 0), length, device, monkeypatch)
    indexer, batch = layer.module.indexer, Batch(length, phase, device)
    q = indexer.q_norm(indexer.q_proj(layer.x).view(1, length, 4, 128))
    k = indexer.k_norm(indexer.k_proj(layer.x).view(1, length, 1, 128))
    q, k = minimax.apply_rotary_pos_emb(q, k, *layer.rope, 2)
    scores, lens = kiln.torch.index_scores(
        q[0, batch.positions],
        batch.cache(k[0, :, 0]),
        sparse_block=128,
        local_blocks=1,
        **batch.arguments,
    )
    blocks = kiln.torch.top_k(scores, lens, k=top_k)
    out = attend_blocks(op, layer, batch, blocks, sparse_block=128)
    layer.check(batch, scores, lens, blocks, 128, out)


def test_top_k_equals_torch(device):
    scores = torch.stack([torch.randperm(50_000, device=device) for _ in range(6)]).float()
    expected = scores.topk(2048).indices.sort().values
    assert torch.equal(
        kiln.torch.top_k(scores.view(3, 2, -1), k=2048).flatten(0, 1), expected.int()
    )


def test_top_k_of_ties_and_nan(device):
    nan, inf = math.nan, math.inf
    rows = [[nan, -0.0, 0.0, inf, -1, 0.0, -inf, 0.0], [-inf, nan, nan, -5, nan, nan, -inf, nan]]
    indices = kiln.torch.top_k(torch.tensor([rows], device=device), k=3)
    assert indices.tolist() == [[[1, 2, 3], [3, -1, -1]]]


def test_wrong_tensors_are_named(device):
    with pytest.raises(kiln.InvalidArgumentError, match="scores has 2 axes"):
        kiln.torch.top_k(torch.zeros(2, 8, device=device), k=3)
    with pytest.raises(kiln.InvalidArgumentError, match="q_starts"):
        kiln.torch.top_k(torch.zeros(2, 1, 8, device=device), k=3, page_size=16)

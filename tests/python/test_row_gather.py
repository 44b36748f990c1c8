"""kiln.torch's gathers from pinned memory, beside transformers' n-gram embedding and indexing."""

import pytest
import torch
from transformers.models.qwen4_exp.configuration_qwen4_exp import Qwen4ExpTextConfig
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

import kiln
import kiln.torch

EOS = 7
ROWS, DIM = 500, 256


def pinned(tensor, device):
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Qwen:
    def __init__(self, device, ngram=3):
        config = Qwen4ExpTextConfig(
            ngram_size=ngram, ngram_vocab_size_base=1000, eos_token_id=EOS, num_hidden_layers=4
        )
        self.layer = Qwen4ExpTextNGramEmbedding(config, (ngram - 1) * 8 * 160, 0).bfloat16()
        self.table = pinned(self.layer.ngram_embedding.weight.data, device)
        names = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
        self.hashing = [getattr(self.layer, name).to(device) for name in names]

    def __call__(self, ids, **batch):
        return kiln.torch.ngram_gather(
            self.table, ids, *self.hashing, pad_token=EOS, stop_at_pad=True, **batch
        ).flatten(1)

    def expected(self, sequences):
        with torch.no_grad():
            return self.layer(sequences, None)


def sequences(count, length):
    ids = torch.randint(248320, (count, length))
    return ids.masked_fill(torch.rand(count, length) < 0.2, EOS)


@pytest.mark.parametrize("ngram", [2, 3, 4])
def test_qwens_embedding_in_prompts_chunks_and_decode_steps(device, ngram):
    qwen, ids = Qwen(device, ngram), sequences(3, 40)
    expected = qwen.expected(ids)
    padded = torch.cat([torch.full((3, ngram - 1), -1), ids], 1).to(device)
    for first, last in [(0, 1), (1, 30), (30, 39), (39, 40)]:
        batch = {"history": padded[:, first : first + ngram - 1]} if first else {}
        if last - first > 1:
            batch["q_starts"] = (torch.arange(4, device=device) * (last - first)).int()
        got = qwen(ids[:, first:last].flatten().to(device), **batch)
        assert torch.equal(got.cpu(), expected[:, first:last].flatten(0, 1))


def test_the_shards_of_a_table_sum_to_the_whole(device):
    table = pinned(torch.randn(ROWS, DIM, dtype=torch.float16), device)
    indices = torch.randint(ROWS, (33, 5))
    parts = [
        kiln.torch.row_gather(table[first : first + 200], indices.to(device), first_row=first)
        for first in range(0, ROWS, 200)
    ]
    assert torch.equal(sum(parts).cpu(), table[indices])


def test_fp8_tables(device):
    table = pinned((64 * torch.randn(ROWS, DIM)).to(torch.float8_e4m3fn), device)
    exponents = torch.randint(115, 130, (ROWS, DIM // 32), dtype=torch.uint8)
    blocks = pinned(exponents.view(torch.float8_e8m0fnu), device)
    indices = torch.randint(ROWS, (9, 24))
    for given, factor in [(0.03, 0.03), (blocks, blocks.float().repeat_interleave(32, 1))]:
        got = kiln.torch.row_gather(table, indices.to(device), table_scale=given)
        assert torch.equal(got.cpu(), (table.float() * factor).bfloat16()[indices])


def test_it_compiles(device):
    qwen, ids = Qwen(device), sequences(20, 1)
    got = torch.compile(qwen, fullgraph=True, backend="aot_eager")(ids[:, 0].to(device))
    assert torch.equal(got.cpu(), qwen.expected(ids)[:, 0])


@pytest.mark.gpu
def test_a_graph_gathers_on_a_side_stream(device):
    qwen, side = Qwen(device), torch.cuda.Stream()
    ids = torch.zeros(16, 3, dtype=torch.int64, device=device)
    qwen(ids[:, 2], history=ids[:, :2])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            got = qwen(ids[:, 2], history=ids[:, :2])
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(3):
        ids.copy_(sequences(16, 3))
        graph.replay()
        assert torch.equal(got.cpu(), qwen.expected(ids.cpu())[:, 2])


@pytest.mark.gpu
def test_a_pageable_table_is_refused_until_it_is_registered(device):
    table = torch.randn(1 << 17, DIM, dtype=torch.bfloat16)
    indices = torch.randint(len(table), (50, 1))
    with pytest.raises(kiln.InvalidArgumentError, match="pin_memory"):
        kiln.torch.row_gather(table, indices.to(device))
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(table.data_ptr(), table.nbytes, 0))
    try:
        assert torch.equal(kiln.torch.row_gather(table, indices.to(device)).cpu(), table[indices])
    finally:
        runtime.cudaHostUnregister(table.data_ptr())


def test_mistakes_are_named(device):
    table = pinned(torch.zeros(ROWS, DIM, dtype=torch.bfloat16), device)
    indices = torch.zeros(4, 2, dtype=torch.int32, device=device)
    with pytest.raises(kiln.InvalidArgumentError, match=r"\[tokens, heads\]"):
        kiln.torch.row_gather(table, indices[0])
    with pytest.raises(kiln.InvalidArgumentError, match="table_scale"):
        kiln.torch.row_gather(table, indices, table_scale=2.0)
    with pytest.raises(kiln.UnsupportedError, match="head_dim"):
        kiln.torch.row_gather(table[:, :20], indices)

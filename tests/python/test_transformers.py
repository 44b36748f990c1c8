"""Whole models under attn_implementation="kiln" and experts_implementation="kiln"."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig, DynamicCache, StaticCache

import kiln
import kiln.transformers
from kiln.transformers._patterns import COMPILER_READS_CLOSURES

WINDOW, LENGTH = 5, 14
COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Every token visits every expert, since a near tie in the router would swamp any rounding error.
# test_transformers_layers.py routes sparsely.
MODELS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "gpt_oss": {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 4},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 12},
    "gemma3_text": {**SLIDING, "query_pre_attn_scalar": 12},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 64,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "first_k_dense_replace": 2,
    },
}
PADDINGS = {
    "none": ["11111111111111", "11111111111111", "11111111111111"],
    "left": ["11111111111111", "00011111111111", "00000000000111"],
    "right": ["11111111111111", "11111111111000", "11100000000000"],
    "holes": ["11011111011111", "00111001111110", "10000000111111"],
}


@pytest.fixture
def runs(monkeypatch):
    """The descriptor of each of Kiln's runs."""
    descriptors, original = [], kiln.Op.run

    def run(op, **arguments):
        descriptors.append(op.descriptor)
        original(op, **arguments)

    monkeypatch.setattr(kiln.Op, "run", run)
    return descriptors


@pytest.fixture(autouse=True)
def no_gradients_and_one_thread():
    """On tensors this small, threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


class Trio:
    """One set of weights in float32, in the stock BF16 path and on Kiln."""

    def __init__(self, model, device):
        self.stock = model.to(device).eval()
        # Buffers, such as rotary frequencies, stay in float32 as they do in from_pretrained.
        for parameter in self.stock.parameters():
            parameter.data = parameter.data.bfloat16()
        self.exact = copy.deepcopy(self.stock).float()
        self.kiln = copy.deepcopy(self.stock)
        self.kiln.set_attn_implementation("kiln")
        if any(hasattr(module, "_apply_gate") for module in model.modules()):
            self.kiln.set_experts_implementation("kiln")

    def check(self, compute):
        exact, stock, ours = (compute(m).float() for m in (self.exact, self.stock, self.kiln))
        assert ours.isfinite().all()
        stock_error, our_error = (stock - exact).abs(), (ours - exact).abs()
        assert stock_error.mean() < 0.05 * exact.std(), "too noisy to judge by"
        assert our_error.mean() <= 1.5 * stock_error.mean()
        assert our_error.max() <= 2 * stock_error.max()


def randomised(config, auto_class=AutoModelForCausalLM):
    """With weights large enough that attention is far from uniform, and sinks and biases count."""
    model = auto_class.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(2, 1)
        elif parameter.dim() > 1 or name.endswith("bias"):
            parameter.normal_(0, 0.125)
    return model


def tiny(name, device, **changes):
    config = AutoConfig.for_model(name, **{**COMMON, **MODELS.get(name, {}), **changes})
    return Trio(randomised(config), device)


def batch(padding, device, extra=0):
    rows = [[int(flag) for flag in row] + [1] * extra for row in PADDINGS[padding]]
    mask = torch.tensor(rows, device=device)
    return torch.randint(1, 90, mask.shape, device=device), mask


def has_expression(runs):
    return any(run.get("mask") or run.get("score") for run in runs)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", MODELS)
def test_logits(device, runs, name, padding):
    ids, mask = batch(padding, device)

    def logits(model):
        result = model(ids, attention_mask=mask, use_cache=False).logits
        assert result.isfinite().all()
        return result[mask.bool()]

    tiny(name, device).check(logits)
    layer = ["attention", "moe"] if name in ("qwen3_moe", "gpt_oss") else ["attention"]
    assert [run["op"] for run in runs] == 2 * layer
    assert has_expression(runs) == (padding in ("right", "holes"))


@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_prefill_and_decode_continue_over_a_cache(device, name, cache_kind, padding):
    ids, mask = batch(padding, device, extra=3)
    ends = [2, 3, 9, 10, 14, 15, 16, 17]  # on both sides of the window's filling

    def logits(model):
        if cache_kind == "static":
            cache = StaticCache(config=model.config, max_cache_len=24)
        else:
            cache = DynamicCache(config=model.config)
        steps = [
            model(ids[:, start:end], mask[:, :end], None, cache).logits
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        return torch.cat(steps, 1)[mask.bool()]

    tiny(name, device).check(logits)


def generated_logits(model, ids, mask, **options):
    """All models are led along the same tokens, since a near tie may fall either way."""
    output = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=4,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, so_far: [row + len(so_far)],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss", "gemma2", "gemma3_text"])
def test_generate(device, runs, name, cache_kind, padding):
    ids, mask = batch(padding, device)
    if padding == "right":
        ids, mask = ids[:2], mask[:2]  # in the last row, the last query's window holds no token
    options = {"cache_implementation": cache_kind, "disable_compile": True}
    tiny(name, device).check(lambda model: generated_logits(model, ids, mask, **options))
    assert sum(run["op"] == "attention" for run in runs) == 8
    assert has_expression(runs) == (padding == "right" or cache_kind == "static")


def test_descriptors_do_not_depend_on_batch_size_or_length(device, runs):
    model = tiny("gpt_oss", device).kiln
    for size, length in [(1, 3), (2, 9), (3, 20)]:
        model.generate(torch.ones(size, length, dtype=torch.long, device=device), max_new_tokens=3)
    assert len({str(run) for run in runs}) == 3  # sliding, full and experts


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text"])
def test_packed_sequences_by_position_ids(device, name):
    ids, _ = batch("none", device)
    lengths = [(14,), (3, 11), (7, 1, 6)]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    positions = positions.to(device)
    tiny(name, device).check(lambda m: m(ids, position_ids=positions, use_cache=False).logits)


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_by_cu_seq_lens_need_no_expression(device, runs, use_cache):
    ids = batch("none", device)[0][:1]
    trio = tiny("gemma2", device)
    starts = torch.tensor([0, 3, 14], device=device)
    packing = {
        "position_ids": torch.tensor([[*range(3), *range(11)]], device=device),
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
    }

    def logits(model):
        if model is trio.kiln:
            return model(ids, use_cache=use_cache, **packing).logits
        return torch.cat([model(part).logits for part in ids.split([3, 11], 1)], 1)

    trio.check(logits)
    assert not has_expression(runs)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_callers_own_additive_mask(device, name):
    ids, _ = batch("none", device)
    bias = torch.randn(3, 1, LENGTH, LENGTH, device=device).bfloat16()
    hidden = (torch.rand_like(bias) < 0.5) & ~torch.eye(LENGTH, dtype=torch.bool, device=device)
    bias = bias.masked_fill(hidden, torch.finfo(bias.dtype).min)
    tiny(name, device).check(lambda model: model(ids, attention_mask=bias.to(model.dtype)).logits)


def test_gemma3_image_tokens_see_each_other(device):
    vision = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config={**COMMON, **MODELS["gemma3_text"]},
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    ids, mask = (tensor[:2] for tensor in batch("left", device))
    ids[:, 5:9] = 95
    pixels = torch.randn(2, 3, 8, 8, device=device).bfloat16()
    inputs = {"attention_mask": mask, "token_type_ids": (ids == 95).long()}
    Trio(randomised(config, transformers.AutoModelForImageTextToText), device).check(
        lambda model: model(ids, pixel_values=pixels.to(model.dtype), **inputs).logits[mask.bool()]
    )


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_encoders(device, runs, name, padding):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "modernbert":
        sizes |= {"local_attention": 6} | dict.fromkeys(
            ["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1
        )
    model = randomised(AutoConfig.for_model(name, **sizes), transformers.AutoModel)
    ids, mask = batch(padding, device)
    Trio(model, device).check(lambda m: m(ids, attention_mask=mask)[0][mask.bool()])
    assert len(runs) == 2
    assert has_expression(runs) == (name == "modernbert" or padding == "holes")


@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
def test_t5_has_cross_attention_and_a_position_bias(device, runs, cache_kind):
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2
    )
    config.decoder_start_token_id = 0
    model = randomised(config, transformers.AutoModelForSeq2SeqLM)
    for name, parameter in model.named_parameters():
        parameter *= 8 if "relative" in name else 0.25 if name.endswith(".q.weight") else 1
    trio = Trio(model, device)
    for stack in (trio.kiln.encoder, trio.kiln.decoder):  # each has a copy of the config
        stack.set_attn_implementation("kiln")
    ids, mask = batch("left", device)
    options = {"cache_implementation": cache_kind, "disable_compile": True}
    trio.check(lambda model: generated_logits(model, ids, mask, **options))
    assert len(runs) == 1 + 4 * 2


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_a_forward_pass_compiles_to_one_graph(device, runs, name):
    torch.compiler.reset()
    trio = tiny(name, device)
    kiln.transformers.lay_out_experts(trio.kiln)
    trio.kiln.compile(fullgraph=True, backend="aot_eager")
    ids, mask = batch("holes", device)
    trio.check(lambda model: model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()])
    is_recognised = bool(runs[0].get("window") or runs[0].get("chunk"))
    assert is_recognised == COMPILER_READS_CLOSURES


def test_one_dynamic_graph_serves_other_batch_sizes_and_lengths(device):
    torch.compiler.reset()
    trio = tiny("gemma2", device)
    trio.kiln.compile(fullgraph=True, dynamic=True, backend="aot_eager")

    def check(size, length):
        ids, mask = (tensor[:size, -length:].clone() for tensor in batch("left", device))
        trio.check(lambda model: model(ids, mask, use_cache=False).logits[mask.bool()])

    check(3, 14)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(2, 12)


def test_generate_compiles_its_decode_step_once(device, runs):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    trio = tiny("qwen3_moe", device)
    ids, mask = batch("left", device)
    compiled = {"cache_implementation": "static", "compile_config": config}
    trio.check(lambda m: generated_logits(m, ids, mask, **(compiled if m is trio.kiln else {})))
    assert len(graphs) == 1
    assert len(runs) == 16


@pytest.mark.gpu
def test_generate_replays_cuda_graphs(device):
    torch.compiler.reset()
    trio = tiny("qwen3_moe", device)
    ids, mask = batch("left", device)
    static = {"cache_implementation": "static"}
    trio.check(lambda m: generated_logits(m, ids, mask, **(static if m is trio.kiln else {})))


def test_float16_and_autocast(device, runs):
    ids, mask = batch("none", device)
    trio = tiny("llama", device)
    expected = trio.exact(ids).logits
    trio.exact.set_attn_implementation("kiln")
    with torch.autocast(device.type, torch.float16):
        logits = trio.exact(ids, attention_mask=mask).logits
    torch.testing.assert_close(logits.float(), expected, atol=0.03, rtol=0)
    assert [run["dtype"] for run in runs] == ["fp16", "fp16"]


def test_laid_out_experts_are_saved_and_loaded_unchanged(device, tmp_path):
    trio = tiny("gpt_oss", device)
    ids, _ = batch("none", device)
    before = trio.kiln(ids).logits
    trio.kiln.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, attn_implementation="kiln", experts_implementation="kiln"
    ).to(device)
    torch.testing.assert_close(loaded.state_dict(), trio.stock.state_dict(), atol=0, rtol=0)
    assert torch.equal(loaded(ids).logits, before)


def test_what_kiln_cannot_do_raises(device):
    ids, _ = batch("none", device)
    model = tiny("llama", device, attention_dropout=0.1).kiln
    with pytest.raises(kiln.UnsupportedError, match="output_attentions.*eager"):
        model(ids, output_attentions=True)
    with pytest.raises(kiln.UnsupportedError, match="head_mask.*eager"):
        model(ids, head_mask=torch.ones(4))
    with torch.enable_grad(), pytest.raises(kiln.UnsupportedError, match="no backward pass"):
        model(ids, labels=ids).loss.backward()
    with pytest.raises(kiln.UnsupportedError, match=r"dropout is 0.1.*model.eval\(\)"):
        model.train()(ids)
    with pytest.raises(kiln.UnsupportedError, match="float32.*dtype=torch.bfloat16"):
        model.eval().float()(ids)
    with pytest.raises(kiln.UnsupportedError, match="head_dim"):
        tiny("llama", device, head_dim=16).kiln(ids)


def test_a_model_that_computes_its_own_attention_raises(device):
    config = transformers.BloomConfig(vocab_size=96, hidden_size=64, n_layer=1, n_head=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="kiln").to(device)
    with pytest.raises(kiln.UnsupportedError, match="computes with its attention mask"):
        model(batch("none", device)[0])


def test_a_pretrained_model(device, runs):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    trio = Trio(model, device)
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    trio.check(lambda model: model(**inputs).logits[inputs.attention_mask.bool()])
    assert len(runs) == 30
    tokens = trio.kiln.generate(**inputs, max_new_tokens=2, do_sample=False)
    assert tokenizer.batch_decode(tokens[:, -2:]) == [" Paris.", " seven,"]


@pytest.fixture(scope="module")
def script():
    """The benchmark. pytest-benchmark, where installed, claims that name for its own fixture."""
    path = Path(__file__).parents[2] / "tools/bench/transformers_generate.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(("name", "stock"), [("qwen3_moe", "sdpa"), ("gpt_oss", "eager")])
def test_the_benchmark_runs_each_path(device, runs, script, name, stock):
    options = f"--random {name} --batch 2 --prompt-tokens 6 --new-tokens 3 --repeats 1".split()
    report = script.compare(script.parse(options), device)
    assert report["stock"]["attention"] == stock
    assert min(report[path]["tokens_per_second"] for path in ("stock", "kiln")) > 0
    assert report["agreement"]["same_context"] > 0.6
    assert all(0 < report[path]["mean_logit_error"] < 0.1 for path in ("stock", "kiln"))
    # Three generations of three steps through two layers, none of them on the stock path.
    assert [run["op"] for run in runs] == ["attention", "moe"] * 18


def test_the_benchmark_keeps_some_layers_of_a_config(device, script, tmp_path):
    AutoConfig.for_model("llama", **COMMON).save_pretrained(tmp_path)
    options = script.parse(["--config", str(tmp_path / "config.json"), "--layers", "1"])
    model, _ = script.load(options, device)
    assert len(model.model.layers) == 1 and model.device == device


def test_the_benchmark_counts_agreement_up_to_the_first_difference(script):
    stock, ours = (
        torch.tensor([[1, 2, 3, 4], [1, 2, 3, 4]]),
        torch.tensor([[1, 2, 3, 4], [1, 9, 3, 4]]),
    )
    assert script.shared_prefix(stock, ours) == 5 / 8

"""Discovery and opting in, pre-warming, and whole models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kiln
import kiln.vllm
from vllm_support import ENVIRONMENT, engine_fixture, log_fixture  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples/models/qwen3-30b-a3b.json"
REGISTRY = "vllm.v1.attention.backends.registry"


def python(*arguments, **variables):
    """What a new process prints after "RESULT", among vLLM's messages."""
    environment = os.environ | ENVIRONMENT | {"KILN_VLLM_MOE": "0"} | variables
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.partition("RESULT")[2].splitlines()[0])


def test_vllms_loader_finds_the_plugin_which_then_does_nothing_but_offer_itself():
    script = f"""
import json, sys, torch
from vllm.plugins import load_general_plugins
from {REGISTRY} import AttentionBackendEnum
before = set(sys.modules)
load_general_plugins()
new = [name for name in set(sys.modules) - before if name.startswith(("vllm", "kiln."))]
changed = [backend.name for backend in AttentionBackendEnum if backend.is_overridden()]
path = AttentionBackendEnum.CUSTOM.get_path()
print("RESULT", json.dumps([changed, path, new, torch.cuda.is_initialized()]))
"""
    changed, path, imported, touched_cuda = python("-c", script)
    assert (changed, path) == (["CUSTOM"], "kiln.vllm.KilnAttentionBackend")
    assert "kiln.vllm" in imported and not touched_cuda
    assert not [name for name in imported if name.startswith(("vllm", "kiln.torch"))]


def test_registering_again_changes_nothing(engine, log):
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    kiln.vllm.register()
    assert AttentionBackendEnum.CUSTOM.get_class() is kiln.vllm.KilnAttentionBackend
    assert [runner.__name__ for runner in op_registry_oot.values()] == ["KilnMoERunner"]
    assert not log


def test_another_plugins_registrations_stand(engine, log, monkeypatch):
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.v1.attention.backends import registry

    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setitem(registry._ATTN_OVERRIDES, custom, "other.Backend")
    monkeypatch.setitem(op_registry_oot, "MoERunner", torch.nn.Identity)
    with pytest.raises(kiln.UnsupportedError, match="already replaced.*unset KILN_VLLM_MOE"):
        kiln.vllm.register()
    assert custom.get_path() == "other.Backend" and "stays other.Backend" in log[0]


def test_a_vllm_without_the_registry_still_starts(engine, log, monkeypatch):
    monkeypatch.delenv("KILN_VLLM_MOE")
    monkeypatch.setitem(sys.modules, REGISTRY, None)
    kiln.vllm.register()
    assert not log


def test_another_version_warns_only_once_kiln_is_chosen(engine, log, monkeypatch):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    monkeypatch.setattr("vllm.__version__", "0.36.1")
    monkeypatch.setenv("KILN_VLLM_MOE", "0")
    kiln.vllm.register()
    assert not log
    AttentionBackendEnum.CUSTOM.get_class()
    assert "written for vLLM 0.35.0, and this is 0.36.1" in log[0]


def test_a_misspelt_switch_raises(engine, monkeypatch):
    monkeypatch.setenv("KILN_VLLM_MOE", "yes")
    with pytest.raises(kiln.InvalidArgumentError, match="KILN_VLLM_MOE is 'yes'; use 1 or 0"):
        kiln.vllm.register()


def prewarmed(*arguments):
    command = [sys.executable, "-m", "kiln", "prewarm", *arguments, "--dry-run", "--json"]
    return json.loads(subprocess.check_output(command))["ops"]


@pytest.mark.parametrize(
    ("flags", "ranks", "arguments"),
    [
        ([], 1, {}),
        (["--tp=8", "--kv-dtype=fp8"], 8, {"kv_cache_dtype": "fp8"}),
        (["--tp=2", "--ep=2"], 2, {"enable_expert_parallel": True}),
    ],
)
def test_a_rank_asks_for_what_prewarm_derives(
    engine, monkeypatch, tmp_path, flags, ranks, arguments
):
    from vllm.distributed import get_ep_group, get_tp_group
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer
    from vllm.platforms import current_platform

    record = tmp_path / "seen.jsonl"
    monkeypatch.setattr("kiln.torch._dispatch._ops", {})
    monkeypatch.setattr("kiln._runtime._default", kiln.Runtime(record=record))
    (tmp_path / "config.json").write_text(EXAMPLE.read_text())
    with engine.configured(tmp_path, **arguments) as config:
        with monkeypatch.context() as world, torch.device("meta"):
            for group in (get_tp_group(), get_ep_group()):
                world.setattr(group, "world_size", ranks)
            block = Qwen3MoeDecoderLayer(config, prefix="model.layers.0")
        current_platform.update_block_size_for_backend(config)
        attention = block.self_attn.attn
        with set_forward_context(None, config, slot_mapping={}):
            attention(torch.zeros(1, attention.num_heads, 128), None, None)
        kiln.torch.prepare(block.mlp.experts.routed_experts.quant_method.descriptor, engine.DEVICE)
    asked, derived = prewarmed(record), prewarmed(EXAMPLE, *flags)
    assert sorted(op["op"] for op in asked) == ["append", "attention", "moe"]
    assert [op for op in asked if op not in derived] == []


TRACED = {
    "enforce_eager": False,
    "compilation_config": {
        "mode": "VLLM_COMPILE",
        "backend": "eager",
        "cudagraph_mode": "NONE",
        "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},
    },
}


@pytest.mark.parametrize(
    ("name", "arguments"), [("qwen3_moe", {}), ("gpt_oss", {}), ("qwen3_moe", TRACED)]
)
def test_a_whole_model_gives_transformers_logits(engine, log, tmp_path, name, arguments):
    from vllm.model_executor.model_loader import get_model

    reference = engine.save_random_model(name, tmp_path)
    texts = {"a": torch.randint(128, (40,)), "b": torch.randint(128, (30,))}
    with torch.no_grad():
        expected = {request: reference(text[None]).logits[0] for request, text in texts.items()}
    errors = []
    with engine.configured(tmp_path, **arguments) as config:
        model = get_model(vllm_config=config)
        runner = engine.Runner(config)
        for counts in ({"a": 38, "b": 9}, {"a": 1, "b": 20}, {"a": 1, "b": 1}):
            buffers = runner.schedule(counts)
            spans = {r: range(runner.lengths[r] - n, runner.lengths[r]) for r, n in counts.items()}
            tokens = torch.cat([texts[r][s.start : s.stop] for r, s in spans.items()])
            positions = engine.ints([p for span in spans.values() for p in span], torch.int64)
            with runner.context(buffers):
                logits = model.compute_logits(model(tokens.to(engine.DEVICE), positions))
            wanted = torch.cat([expected[r][s.start : s.stop] for r, s in spans.items()])
            errors.append((logits.float().cpu() - wanted).norm(dim=1) / wanted.norm(dim=1))
    (message,) = log
    assert message.startswith("Kiln runs MoE layers")
    assert torch.cat(errors).max() < 0.025, errors


GENERATE = """
import json, sys
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
llm = LLM(sys.argv[1], attention_backend="CUSTOM", skip_tokenizer_init=True, max_num_seqs=8,
          max_num_batched_tokens=128, kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.05,
          kernel_config={"enable_jit_warmup": False})
prompts = [{"prompt_token_ids": tokens} for tokens in json.loads(sys.argv[2])]
greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, detokenize=False)
outputs = [result.outputs[0] for result in llm.generate(prompts, greedy)]
steps = [[[t, p[t].logprob] for t, p in zip(o.token_ids, o.logprobs)] for o in outputs]
print("RESULT", json.dumps(steps))
"""


@pytest.mark.gpu
def test_the_engine_generates_what_transformers_would(engine, tmp_path):
    """Compiled and in CUDA graphs, as by default, with more requests and tokens than fit a step."""
    folder, record = tmp_path / "model", tmp_path / "seen.jsonl"
    reference = engine.save_random_model("qwen3_moe", folder)
    prompts = [torch.randint(128, (length,)).tolist() for length in range(3, 99, 6)]
    variables = {"KILN_VLLM_MOE": "1", "KILN_RECORD": str(record)}
    variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # which would need nvcc
    results = python("-c", GENERATE, folder, json.dumps(prompts), **variables)
    assert {op["op"] for op in prewarmed(record)} == {"append", "attention", "moe"}

    errors, is_greedy = [], []
    for prompt, steps in zip(prompts, results, strict=True):
        text = torch.tensor([prompt + [token for token, _ in steps]])
        with torch.no_grad():
            expected = reference(text).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        for logprobs, (token, logprob) in zip(expected, steps, strict=True):
            errors.append(abs(logprobs[token].item() - logprob))
            is_greedy.append(logprobs.argmax().item() == token)
    assert len(errors) == 8 * len(prompts)
    assert max(errors) < 0.05, errors
    assert sum(is_greedy) > 0.85 * len(is_greedy)

"""Drives vLLM's layers as its model runner does, through the runner's own helpers."""

import contextlib
import itertools
import math

import torch
import transformers
from vllm import plugins
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor import custom_op
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu import attn_utils

DEVICE = torch.device(current_platform.device_type)
MAX_LENGTH = 128
TINY = {
    "vocab_size": 128,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    # All of them, since a near tie in the router would swamp any rounding error.
    "num_experts_per_tok": 4,
    "max_position_embeddings": MAX_LENGTH,
    "initializer_range": 0.08,
    "eos_token_id": 1,
    "dtype": "bfloat16",
}
MODELS = {
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **TINY,
        architectures=["Qwen3MoeForCausalLM"],
        num_experts=4,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    ),
    "gpt_oss": transformers.GptOssConfig(
        **TINY,
        architectures=["GptOssForCausalLM"],
        num_local_experts=4,
        intermediate_size=64,
        sliding_window=8,
    ),
}
_default_model = None


@contextlib.contextmanager
def started(folder):
    global _default_model
    _default_model = folder / "model"
    MODELS["qwen3_moe"].save_pretrained(_default_model)
    # Given the classes, vLLM does not start a process to inspect each.
    for model in (Qwen3MoeForCausalLM, GptOssForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    hooks = torch.nn.modules.module._global_module_registration_hooks
    hooks_before = set(hooks)
    plugins.plugins_loaded = False
    plugins.load_general_plugins()
    with configured():
        store = f"file://{folder}/store"
        init_distributed_environment(1, 0, store, 0, current_platform.dist_backend)
        initialize_model_parallel()
    try:
        yield
    finally:
        destroy_model_parallel()
        destroy_distributed_environment()
        AttentionBackendEnum.CUSTOM.clear_override()
        custom_op.op_registry_oot.pop("MoERunner", None)
        for key in set(hooks) - hooks_before:
            del hooks[key]


@contextlib.contextmanager
def configured(model=None, **arguments):
    """The state in which vLLM builds a model, for `vllm serve` with these arguments."""
    defaults = {
        "attention_backend": "CUSTOM",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": MAX_LENGTH,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 8,
    }
    arguments = EngineArgs(model=str(model or _default_model), **defaults | arguments)
    config = arguments.create_engine_config()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        DEVICE,
        torch.no_grad(),
    ):
        yield config


def finish_loading(config, *layers):
    process_weights_after_loading(torch.nn.ModuleList(layers), config.model_config, DEVICE)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Runner:
    """Plans, allocates and binds the caches of the config's layers. They start as NaN."""

    def __init__(self, config):
        self.config = config
        layers = config.compilation_config.static_forward_context
        current_platform.update_block_size_for_backend(config)
        specs = attn_utils.get_kv_cache_layer_configs(config)
        layouts = get_supported_kv_cache_layouts(layers[name].attn_backend for name in specs)
        resolve_kv_cache_layout(config, [[each.name for each in layouts]], specs.values())
        groups = get_global_kv_cache_groups(config, [specs])
        (self.plan,) = get_kv_cache_configs(config, [specs], [2 << 20], groups)
        self.groups, self.graphs, self.page_sizes = attn_utils.init_attn_backend(
            self.plan, config, DEVICE
        )
        attn_utils.init_kv_cache(
            layers,
            self.plan,
            DEVICE,
            self.page_sizes,
            config,
            attn_groups=itertools.chain(*self.groups),
            allocate=lambda size: torch.full((size,), -1, dtype=torch.int8, device=DEVICE),
        )
        self.lengths = {}
        self._pages = {}
        # Page 0 is vLLM's null page.
        self._free = (torch.randperm(self.plan.num_blocks - 1) + 1).tolist()

    def _page(self, group, request, index):
        key = (group, request, index)
        if key not in self._pages:
            self._pages[key] = self._free.pop()
        return self._pages[key]

    def schedule(self, counts, padded_requests=0, padded_tokens=0):
        """The buffers of a step in which each request of `counts` gains that many tokens."""
        for request, count in counts.items():
            self.lengths[request] = self.lengths.get(request, 0) + count
        lengths = [self.lengths[request] for request in counts] + [0] * padded_requests
        starts = [0, *itertools.accumulate([*counts.values()] + [0] * padded_requests)]
        tables, slots = [], []
        for group, size in enumerate(self.page_sizes):
            table = [[0] * math.ceil(MAX_LENGTH / size) for _ in lengths]
            new_slots = []
            for row, (request, count) in zip(table, counts.items(), strict=False):
                length = self.lengths[request]
                for index in range(math.ceil(length / size)):
                    row[index] = self._page(group, request, index)
                new_slots += [
                    row[p // size] * size + p % size for p in range(length - count, length)
                ]
            tables.append(table)
            slots.append(new_slots + [-1] * padded_tokens)
        return {
            "query_start_loc_gpu": ints(starts),
            "query_start_loc_cpu": ints(starts).cpu(),
            "seq_lens": ints(lengths),
            "seq_lens_cpu_upper_bound": ints(lengths).cpu(),
            "block_tables": [ints(table) for table in tables],
            "slot_mappings": ints(slots, torch.int64),
        }

    def context(self, buffers, **options):
        """The forward context of a step."""
        tokens = buffers["slot_mappings"].shape[1]
        with torch.device("cpu"):  # as when vLLM serves
            metadata = attn_utils.build_attn_metadata(
                self.groups,
                num_reqs=len(buffers["seq_lens"]),
                num_tokens=tokens,
                max_query_len=int(buffers["query_start_loc_cpu"].diff().max()),
                max_seq_len=MAX_LENGTH,
                kv_cache_config=self.plan,
                **buffers,
                **options,
            )
        slots = attn_utils.build_slot_mappings_by_layer(buffers["slot_mappings"], self.plan)
        return set_forward_context(metadata, self.config, tokens, slot_mapping=slots)


def save_random_model(name, folder):
    """Writes a checkpoint, and returns transformers' float32 model of the same weights."""
    with torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_config(
            MODELS[name], attn_implementation="eager", experts_implementation="eager"
        )
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(("bias", "sinks")):
            parameter.data.normal_(std=2 if parameter_name.endswith("sinks") else 0.2)
    model.save_pretrained(folder)
    return model.float().eval()

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, overload

class Tensor(Protocol):
    def __dlpack__(self) -> Any: ...

class Stream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...

# Each family's arguments and their kinds. The first tells the device.
FIELDS: dict[str, dict[str, Literal["read", "written", "float", "int", "parts", "inputs"]]]

def version() -> str: ...
def check_supported(descriptor: str, arch: str | None) -> None: ...
def device_of(tensor: object, name: str) -> int: ...
def signature(tensors: tuple[object, ...], /) -> bytes: ...

class Runtime:
    def __init__(
        self,
        cache: str | None,
        policy: int,
        tune_budget_s: float,
        cache_layers: list[str] | None,
        cache_max_bytes: int,
        record: str | None,
        dependent_launch: bool,
    ) -> None: ...

class Op:
    def __init__(self, runtime: Runtime, descriptor: str, device: int, /) -> None: ...
    @property
    def device(self) -> int: ...
    def workspace_size(self, max_tokens: int, max_requests: int = 0) -> int: ...
    def repack_size(self) -> int: ...
    @overload  # attention
    def run(
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        q_starts: Tensor,
        lse: Tensor | None = None,
        kv_lens: Tensor | None = None,
        kv_starts: Tensor | None = None,
        block_table: Tensor | None = None,
        scale: float = 0,
        max_q_len: int = 0,
        q_scale: Tensor | float | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        sinks: Tensor | None = None,
        page_starts: Tensor | None = None,
        page_ids: Tensor | None = None,
        last_page_lens: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        tree_mask: Tensor | None = None,
        selected_blocks: Tensor | None = None,
        inputs: Mapping[str, Tensor | int | float] | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # mla
    def run(
        self,
        *,
        q_latent: Tensor,
        q_rope: Tensor,
        kv_latent: Tensor,
        kv_rope: Tensor,
        out: Tensor,
        scale: float,
        kv_scale: Tensor | float | None = None,
        lse: Tensor | None = None,
        q_starts: Tensor | None = None,
        kv_lens: Tensor | None = None,
        block_table: Tensor | None = None,
        indices: Tensor | None = None,
        sinks: Tensor | None = None,
        top_k_lens: Tensor | None = None,
        extra_latent: Tensor | None = None,
        extra_rope: Tensor | None = None,
        extra_scale: Tensor | None = None,
        extra_indices: Tensor | None = None,
        positions: Tensor | None = None,
        cos_sin: Tensor | None = None,
        out_scale: Tensor | None = None,
        q_norm_eps: float = 0.0,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # indexer
    def run(
        self,
        *,
        q: Tensor,
        k: Tensor,
        q_starts: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        scores: Tensor,
        lens: Tensor,
        k_scale: Tensor | None = None,
        weights: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # top_k
    def run(
        self,
        *,
        scores: Tensor,
        indices: Tensor,
        lens: Tensor | None = None,
        q_starts: Tensor | None = None,
        block_table: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # sparse_prefill
    def run(  # type: ignore[overload-cannot-match]  # attention has all of its keywords
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        q_starts: Tensor,
        selected_blocks: Tensor,
        lse: Tensor | None = None,
        kv_lens: Tensor | None = None,
        kv_starts: Tensor | None = None,
        block_table: Tensor | None = None,
        scale: float = 0.0,
        page_starts: Tensor | None = None,
        page_ids: Tensor | None = None,
        last_page_lens: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # append
    def run(
        self,
        *,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        positions: Tensor | None = None,
        cos_sin: Tensor | None = None,
        q: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # merge
    def run(
        self,
        *,
        out: Tensor,
        part_outs: Sequence[Tensor],
        part_lses: Sequence[Tensor],
        lse: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # delta_rule
    def run(
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor,
        beta: Tensor,
        out: Tensor,
        a_log: Tensor,
        gate_bias: Tensor,
        state: Tensor,
        q_starts: Tensor | None = None,
        state_slots: Tensor | None = None,
        has_state: Tensor | None = None,
        scale: float = 0,
        max_q_len: int = 0,
        conv_weight: Tensor | None = None,
        conv_state: Tensor | None = None,
        out_gate: Tensor | None = None,
        norm_weight: Tensor | None = None,
        draft_lens: Tensor | None = None,
        accepted_lens: Tensor | None = None,
        drafts: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # mamba
    def run(
        self,
        *,
        x: Tensor,
        out: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        a: Tensor,
        state: Tensor,
        z: Tensor | None = None,
        dt_bias: Tensor | None = None,
        skip: Tensor | None = None,
        q_starts: Tensor | None = None,
        state_slots: Tensor | None = None,
        has_state: Tensor | None = None,
        norm_weight: Tensor | None = None,
        dt_min: float = 0,
        dt_max: float = 0,
        max_q_len: int = 0,
        norm_eps: float = 0,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # short_conv
    def run(
        self,
        *,
        x: Tensor,
        out: Tensor,
        conv_weight: Tensor,
        conv_state: Tensor,
        conv_bias: Tensor | None = None,
        q_starts: Tensor | None = None,
        state_slots: Tensor | None = None,
        has_state: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # moe
    def run(
        self,
        *,
        x: Tensor,
        out: Tensor,
        gate_up: Tensor,
        gate_up_scales: Tensor | None = None,
        gate_up_input_scales: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        down: Tensor,
        down_scales: Tensor | None = None,
        down_input_scales: Tensor | None = None,
        down_bias: Tensor | None = None,
        router_logits: Tensor | None = None,
        router_bias: Tensor | None = None,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        expert_map: Tensor | None = None,
        shared_weights: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # route
    def run(
        self,
        *,
        router_logits: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        router_bias: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # placement
    def run(
        self,
        *,
        expert_ids: Tensor,
        counts: Tensor,
        dest_ranks: Tensor,
        dest_rows: Tensor,
        row_starts: Tensor,
        row_counts: Tensor | None = None,
        copied_experts: Tensor | None = None,
        rank: int = 0,
        row_multiple: int = 0,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # row_gather
    def run(
        self,
        *,
        out: Tensor,
        table: Tensor,
        table_scale: Tensor | float | None = None,
        indices: Tensor | None = None,
        token_ids: Tensor | None = None,
        history: Tensor | None = None,
        q_starts: Tensor | None = None,
        multipliers: Tensor | None = None,
        head_sizes: Tensor | None = None,
        head_offsets: Tensor | None = None,
        pad_token: int = 0,
        stop_at_pad: int = 0,
        first_row: int = 0,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # grouped_gemm
    def run(
        self,
        *,
        x: Tensor,
        out: Tensor,
        weights: Tensor,
        weights_scales: Tensor | None = None,
        weights_input_scales: Tensor | None = None,
        weights_bias: Tensor | None = None,
        row_starts: Tensor | None = None,
        row_counts: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # gemm
    def run(
        self,
        *,
        x: Tensor,
        out: Tensor,
        weight: Tensor,
        weight_scales: Tensor | None = None,
        x_scales: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        router_logits: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # repack
    def run(
        self,
        *,
        source: Tensor,
        packed: Tensor,
        source_scales: Tensor | None = None,
        source_global_scales: Tensor | None = None,
        source_zero_points: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # attn_res
    def run(
        self,
        *,
        prefix: Tensor,
        query: Tensor,
        out: Tensor,
        y: Tensor | None = None,
        blocks: Tensor | None = None,
        summary: Tensor | None = None,
        summary_lse: Tensor | None = None,
        norm_weight: Tensor | None = None,
        restart: int = 0,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # attn_res_summary
    def run(
        self,
        *,
        blocks: Tensor,
        queries: Tensor,
        summaries: Tensor,
        lse: Tensor,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # mhc
    def run(
        self,
        *,
        streams: Tensor,
        y: Tensor | None = None,
        pre: Tensor | None = None,
        post: Tensor | None = None,
        comb: Tensor | None = None,
        weight: Tensor | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        out: Tensor | None = None,
        out_fp8: Tensor | None = None,
        out_scales: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...
    @overload  # hyper_connection
    def run(
        self,
        *,
        streams: Tensor,
        y: Tensor | None = None,
        inject: Tensor | None = None,
        out: Tensor | None = None,
        norm_weight: Tensor | None = None,
        down_weight: Tensor | None = None,
        up_weight: Tensor | None = None,
        inject_weight: Tensor | None = None,
        workspace: Tensor | None = None,
        stream: Stream | int | None = None,
    ) -> None: ...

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

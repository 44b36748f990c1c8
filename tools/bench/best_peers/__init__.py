"""The fastest known kernels for attention, MLA, MoE and KDA, of which none comes with PyTorch.

Each module here imports one library and offers `builders(task)`: its settings that suit the task.
A builder does what an engine does once for all layers, and returns the call that is timed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from attention_task import Batch
from kda_task import Recurrence
from moe_task import Layer
from peer import Row, Run, Setting

Task = Batch | Layer | Recurrence
Builders = dict[str, Callable[[], Run]]


def task_type(row: Row) -> type[Task] | None:
    """None if the row asks for something that the peers would leave out."""
    fields = {*row, *row.get("options", {})} - {"name", "group", "options"}
    kinds: tuple[type[Task], ...] = (Batch, Layer, Recurrence)
    return next((kind for kind in kinds if fields <= kind.FIELDS), None)


def _build_and_run(build: Callable[[], Run]) -> torch.Tensor:
    return build()()


@dataclass(frozen=True)
class BestPeer:
    name: str
    library: str
    adapter: str
    takes: type[Task]

    def load(self) -> ModuleType:
        return import_module(f"{__name__}.{self.adapter}")

    def builders(self, task: Task) -> Builders:
        return self.load().builders(task) if isinstance(task, self.takes) else {}

    def settings(self, row: Row) -> Iterator[Setting]:
        if task_type(row) is not self.takes:
            return
        task = self.takes(row)
        for name, build in self.builders(task).items():
            # Built by its first run, so that a failure costs only this setting.
            run = partial(_build_and_run, cache(build))
            yield Setting(self.name, run, task.check, name, stateless=True)


BEST_PEERS = (
    BestPeer("FA3", "flash_attn_interface", "fa3", Batch),
    BestPeer("FlashInfer", "flashinfer", "flash_infer", Batch),
    BestPeer("FlashMLA", "flash_mla", "flashmla", Batch),
    BestPeer("vLLM", "vllm", "vllm_moe", Layer),
    BestPeer("OGS", "triton_kernels", "ogs", Layer),
    BestPeer("DeepGEMM", "deep_gemm", "deepgemm", Layer),
    BestPeer("FlashKDA", "flash_kda", "flashkda", Recurrence),
)


def installed() -> list[BestPeer]:
    return [peer for peer in BEST_PEERS if find_spec(peer.library)]

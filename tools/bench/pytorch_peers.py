"""Picks a row's peers among those that need only PyTorch, or are written in it."""

from collections.abc import Iterator

from attention_peers import attention_settings
from delta_rule_peers import delta_rule_settings
from gemm_peers import gemm_settings
from mamba_peers import mamba_settings
from moe_peers import moe_settings
from peer import Row, Setting
from residual_peers import residual_settings


def pytorch_settings(row: Row, with_flex: bool) -> Iterator[Setting]:
    quantised = "fp8" in row.get("kv_dtype", "") or row.get("weights", "bf16") != "bf16"
    if "latent_dim" in row or (quantised and row.get("op") != "gemm"):
        return iter(())  # PyTorch has no kernel for the same task.
    if row.get("op") in ("indexer", "top_k", "sparse_prefill"):
        return iter(())  # sparse.py has their peers.
    if row.get("op") in ("placement", "row_gather"):
        return iter(())  # The first has no peer in PyTorch, and row_gather.py has the second's.
    if row.get("group") in ("kda", "delta_rule"):
        return delta_rule_settings(row)
    if row.get("op") in ("mamba", "short_conv"):
        return mamba_settings(row)
    if row.get("op") == "gemm":
        return gemm_settings(row)
    if row.get("group") == "residual":
        return residual_settings(row)
    return moe_settings(row) if "tokens" in row else attention_settings(row, with_flex)

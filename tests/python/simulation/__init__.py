"""A stand-in for a GPU, so that all above the kernels is tested on any machine.

CPU tensors pass for CUDA ones. Each call goes through the real library, which checks its descriptor
and tensors and launches on a fake driver. Then plain PyTorch writes what the C headers promise.
"""

import ctypes
import os
from pathlib import Path

import torch

import kiln
from simulation import attention, delta_rule, gemm, mamba, moe, residual, serving, sparse

FAKES = Path(os.environ.get("KILN_BUILD_DIR", Path(__file__).parents[3] / "build")) / "fake_driver"
# What a child process needs to find the same fake GPUs and compiler.
ENVIRONMENT = {"FAKE_GPUS": "90:132 80:108", "KILN_NVRTC": str(FAKES / "libfake_nvrtc.so")}
CONTRACTS = {
    "attention": attention.attend,
    "indexer": sparse.index_scores,
    "top_k": sparse.top_k,
    "sparse_prefill": sparse.attend_blocks,
    "append": attention.append,
    "merge": attention.merge,
    "delta_rule": delta_rule.delta_rule,
    "kda": delta_rule.delta_rule,
    "moe": moe.moe,
    "placement": serving.placement,
    "row_gather": serving.row_gather,
    "repack": moe.repack,
    "gemm": gemm.gemm,
    "mamba": mamba.mamba,
    "short_conv": mamba.short_conv,
    "attn_res": residual.attn_res,
    "attn_res_summary": residual.attn_res_summary,
    "mhc": residual.mhc,
    "hyper_connection": residual.hyper_connection,
}
_EXCHANGE_NAME = b"dlpack_exchange_api"


class Launches(ctypes.Structure):
    """This thread's count of launches, and where its last one went."""

    _fields_ = [("stream", ctypes.c_void_p), ("device", ctypes.c_int), ("count", ctypes.c_int)]


def launches():
    function = ctypes.CDLL(FAKES / "libcuda.so.1").fake_launches
    function.restype = ctypes.POINTER(Launches)
    return function().contents


def claim(device=0, stream=0):
    """Says where this thread's tensors are, and which stream is current."""
    ctypes.CDLL(FAKES / "libfake_exchange.so").fake_claim(device, ctypes.c_void_p(stream))


def start():
    os.environ.update(ENVIRONMENT)
    # Kiln asks for the driver by this name, and so gets the loaded one.
    ctypes.CDLL(FAKES / "libcuda.so.1")
    _disguise_tensors()
    kiln.Op.run = _run
    # This fills new tensors with NaN, which shows any reliance on rows that no kernel writes.
    torch.use_deterministic_algorithms(True, warn_only=True)


def export(tensor, max_version):
    """A DLPack capsule that puts `tensor` on a GPU, be it there or not."""
    capsule = tensor.__dlpack__(max_version=max_version)
    name, device_offset = (b"dltensor_versioned", 40) if max_version else (b"dltensor", 8)
    ctypes.c_int.from_address(_unwrap(capsule, name) + device_offset).value = 2  # kDLCUDA
    return capsule


def _unwrap(capsule, name):
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def _disguise_tensors():
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, text, pointer)
    disguise = ctypes.CFUNCTYPE(pointer, pointer)
    table = _unwrap(torch.Tensor.__dlpack_c_exchange_api__, _EXCHANGE_NAME)
    table = disguise(("fake_exchange", ctypes.CDLL(FAKES / "libfake_exchange.so")))(table)
    torch.Tensor.__dlpack_c_exchange_api__ = wrap(("PyCapsule_New", ctypes.pythonapi))(
        table, _EXCHANGE_NAME, None
    )


def _run(op, **arguments):
    kiln._native.Op.run(op, **arguments)
    contract = CONTRACTS.get(op.descriptor["op"])
    given = {
        # A kernel writes memory behind autograd's back.
        name: value.data if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
        if value is not None and name not in ("stream", "workspace")
    }
    if "selected_blocks" in given:
        contract = sparse.attend_blocks
    elif "q_latent" in given and "indices" in given:
        contract = sparse.attend_slots
    if contract is not None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            contract(op.descriptor, **given)

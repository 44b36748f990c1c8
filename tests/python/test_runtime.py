"""The layer that knows no framework."""

import ast
import concurrent.futures
import logging
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import kiln
import simulation
from shell import ROOT

ATTENTION = {"op": "attention", "q_heads": 4, "kv_heads": 2, "head_dim": 64}
MERGE = {"op": "merge", "q_heads": 4, "value_dim": 64}


def batch(device):
    q, k, v = (torch.randn(9, heads, 64, device=device).bfloat16() for heads in (4, 2, 2))
    starts = torch.tensor([0, 9], dtype=torch.int32, device=device)
    return dict(q=q, k=k, v=v, out=torch.full_like(q, torch.nan), q_starts=starts, kv_starts=starts)


def aligned_bytes(count, device):
    memory = torch.empty(count + 256, dtype=torch.uint8, device=device)
    return memory[-memory.data_ptr() % 256 :][:count]


@pytest.fixture(scope="module")
def op():
    return kiln.Op(ATTENTION)


def test_each_status_has_its_exception(tmp_path):
    with pytest.raises(ValueError, match='"hidden" is 100; give a multiple of 8') as raised:
        kiln.Op({"op": "moe", "experts": 8, "top_k": 2, "hidden": 100, "intermediate": 64})
    assert raised.type is kiln.InvalidArgumentError
    with pytest.raises(kiln.UnsupportedError, match="give 104"):
        kiln.check_supported(ATTENTION | {"head_dim": 100}, "sm_90a")
    with pytest.raises(kiln.NoDeviceError, match="device is 99"):
        kiln.Op(MERGE, device=99)
    with pytest.raises(kiln.CacheMissError, match="kiln compile"):
        kiln.Op(MERGE, runtime=kiln.Runtime(tmp_path / "empty.db", policy="cache_only"))


def test_the_environment_sets_the_policy(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_POLICY", "cache_only")
    with pytest.raises(kiln.CacheMissError):
        kiln.Op(MERGE, runtime=kiln.Runtime(tmp_path / "empty.db"))
    monkeypatch.setenv("KILN_POLICY", "cached")
    with pytest.raises(kiln.InvalidArgumentError, match="KILN_POLICY is 'cached'; use one of"):
        kiln.Runtime()


def test_a_runtime_takes_layers_and_records(tmp_path):
    kiln.Op(MERGE, runtime=kiln.Runtime(tmp_path / "warm.db"))
    options = {"cache_layers": [tmp_path / "warm.db"], "record": tmp_path / "ops.jsonl"}
    kiln.Op(MERGE, runtime=kiln.Runtime(tmp_path / "own.db", policy="cache_only", **options))
    assert '"merge"' in options["record"].read_text()


def test_text_is_never_cut_at_a_nul(tmp_path):
    with pytest.raises(kiln.InvalidArgumentError, match="NUL"):
        kiln.Op('{"op": "route", "experts": 8, "top_k": 2}\0 and more')
    with pytest.raises(kiln.InvalidArgumentError, match="cache holds a NUL"):
        kiln.Runtime(f"{tmp_path}/a\0b")


def test_messages_go_to_the_kiln_logger(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "kiln"):
        kiln.Op(MERGE, runtime=kiln.Runtime(tmp_path / "cache.db"))
    assert any(r.levelno == logging.INFO and "compiled" in r.message for r in caplog.records)


def test_a_given_workspace_serves_and_is_checked(op, device):
    tensors = batch(device)
    workspace = aligned_bytes(op.workspace_size(9), device)
    op.run(**tensors, workspace=workspace)
    assert tensors["out"].isfinite().all()
    with pytest.raises(kiln.InvalidArgumentError, match="workspace_bytes is 256"):
        op.run(**tensors, workspace=workspace[:256])
    with pytest.raises(kiln.InvalidArgumentError, match="contiguous"):
        op.run(**tensors, workspace=workspace[::2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kv_len": 3}, TypeError, 'no argument "kv_len"; it takes q, k, v, out'),
        ({"k": [1.0]}, TypeError, "k is a list; pass a tensor"),
        ({"scale": "half"}, TypeError, "scale is 'half'; pass a number"),
        ({"max_q_len": 2**31}, TypeError, "max_q_len is 2147483648"),
        ({"inputs": [1]}, TypeError, "inputs is not a mapping"),
        ({"stream": "default"}, TypeError, "stream is neither"),
        ({"out": None}, ValueError, "out is NULL"),
        ({"q": None}, ValueError, "q is NULL"),
        ({"v": np.zeros((9, 2, 64), np.float16)}, ValueError, "v is on DLPack device type 1"),
        ({"lse": np.broadcast_to(np.float32(0), (9, 4))}, ValueError, "lse is read-only"),
    ],
)
def test_a_wrong_argument_is_named(op, device, change, error, message):
    with pytest.raises(error, match=message):
        op.run(**batch(device) | change)


def test_run_takes_only_keywords_of_an_operation_that_exists(op, device):
    with pytest.raises(TypeError, match="only keywords"):
        kiln._native.Op.run(op, batch(device)["q"])
    with pytest.raises(TypeError, match="was not created"):
        kiln.Op.__new__(kiln.Op).run(**batch(device))


def test_python_numbers_serve_as_scales_and_inputs(device):
    fields = {"kv_dtype": "fp8_e4m3", "mask": "q_pos - kv_pos < w", "inputs": {"w": "int32"}}
    tensors = batch(device)
    for name in "kv":
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    kiln.Op(ATTENTION | fields).run(**tensors, v_scale=2.0, inputs={"w": 1})
    own_value = tensors["v"].bfloat16().repeat_interleave(2, 1)
    torch.testing.assert_close(tensors["out"], 2 * own_value)


@pytest.mark.gpu
def test_cpu_tensors_are_refused(op):
    with pytest.raises(kiln.InvalidArgumentError, match="q is not on a GPU"):
        op.run(**batch("cpu"))


class Foreign:
    """A framework that has only the __dlpack__ protocol."""

    def __init__(self, tensor, streams):
        self.tensor, self.streams = tensor, streams

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        return simulation.export(self.tensor, max_version)


class ForeignBeforeVersion1(Foreign):
    def __dlpack__(self, *, stream):
        return super().__dlpack__(stream=stream, max_version=None)


@pytest.mark.parametrize("framework", [Foreign, ForeignBeforeVersion1])
def test_any_dlpack_tensor_serves_and_is_told_the_stream(op, device, framework):
    streams = []
    tensors = {name: framework(tensor, streams) for name, tensor in batch(device).items()}
    workspace = framework(aligned_bytes(op.workspace_size(9), device), streams)
    with pytest.raises(kiln.InvalidArgumentError, match="workspace is NULL"):
        kiln._native.Op.run(op, **tensors)
    kiln._native.Op.run(op, **tensors, workspace=workspace)
    assert set(streams) == {1}  # the protocol's name for the default stream
    if device.type == "cuda":
        assert tensors["out"].tensor.isfinite().all()


@pytest.mark.simulated
def test_one_runtime_serves_threads_on_their_own_devices_and_streams(tmp_path):
    runtime = kiln.Runtime(tmp_path / "cache.db")

    def serve(thread):
        device, stream = thread % 2, 0x1000 * (thread + 1)
        simulation.claim(device, stream)
        op = kiln.Op(ATTENTION, device, runtime)
        for _ in range(20):
            op.run(**batch("cpu"))
            assert (simulation.launches().device, simulation.launches().stream) == (device, stream)
        simulation.claim(1 - device, stream)
        with pytest.raises(kiln.InvalidArgumentError, match="create an operation for each GPU"):
            op.run(**batch("cpu"))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(serve, range(6)))


@pytest.mark.simulated
def test_another_stream_needs_a_workspace_of_its_own(op):
    class Stream:
        def __cuda_stream__(self):
            return (0, 0x7000)

    with pytest.raises(kiln.InvalidArgumentError, match="workspace is NULL"):
        op.run(**batch("cpu"), stream=0x7000)
    for stream, handle in ((Stream(), 0x7000), (0x8000, 0x8000)):
        op.run(**batch("cpu"), stream=stream, workspace=aligned_bytes(op.workspace_size(9), "cpu"))
        assert simulation.launches().stream == handle


@pytest.mark.parametrize("phase", ["compiling", "timing"])
def test_ctrl_c_stops_tuning_and_leaves_no_record(tmp_path, phase):
    # A worker that never answers, so that only the signal can end the run in time.
    worker, started = tmp_path / "worker", tmp_path / "started"
    worker.write_text(
        f"#!/bin/sh\necho $$ > {started}.new\nmv {started}.new {started}\nexec sleep 600"
    )
    worker.chmod(0o755)
    script = f"""if True:
        import logging, signal, kiln
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.basicConfig(level=logging.INFO)
        runtime = kiln.Runtime({str(tmp_path / "cache.db")!r}, policy="tune", tune_budget_s=600)
        try:
            kiln.Op({ATTENTION | {"q_heads": 6}}, runtime=runtime)
        except KeyboardInterrupt:
            print("interrupted")"""
    environment = os.environ | simulation.ENVIRONMENT
    environment |= {"LD_LIBRARY_PATH": str(simulation.FAKES), "KILN_WORKER": str(worker)}
    environment["FAKE_COMPILE_MS"] = "500" if phase == "compiling" else "0"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as child:
        try:
            next(line for line in child.stderr if "compiled" in line)
            while phase == "timing" and not started.exists() and child.poll() is None:
                time.sleep(0.05)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "interrupted\n"
        finally:
            child.kill()
    if phase == "timing":
        assert not Path("/proc", started.read_text().strip()).exists()
    cache = sqlite3.connect(tmp_path / "cache.db")
    assert cache.execute("SELECT count(*) FROM tunings").fetchone() == (0,)
    assert cache.execute("SELECT count(*) FROM binaries").fetchone() > (0,)


def test_a_daemon_thread_inside_kiln_lets_the_process_end(tmp_path):
    script = f"""if True:
        import threading, time, kiln
        runtime = kiln.Runtime({str(tmp_path / "cache.db")!r})
        def create_forever():
            for heads in range(1, 1025):
                kiln.Op({MERGE} | dict(q_heads=heads), runtime=runtime)
        class SlowShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)
        time.kept = SlowShutdown()
        threading.Thread(target=create_forever, daemon=True).start()
        time.sleep(0.2)"""
    environment = os.environ | simulation.ENVIRONMENT
    environment |= {"LD_LIBRARY_PATH": str(simulation.FAKES), "FAKE_COMPILE_MS": "60"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_the_stubs_name_every_argument():
    stubs = ast.parse((ROOT / "python/kiln/_native.pyi").read_text())
    overloads = [node for node in ast.walk(stubs) if getattr(node, "name", "") == "run"]
    assert [{argument.arg for argument in node.args.kwonlyargs} for node in overloads] == [
        {*fields, "workspace", "stream"} for fields in kiln._native.FIELDS.values()
    ]


def test_every_field_of_the_c_structs_has_a_keyword():
    members = re.findall(
        r"member kiln_(\w+)_args at \d+: .* (\w+)", (ROOT / "tests/data/abi.txt").read_text()
    )
    counts = {"size", "parts", "input_count"}
    assert {pair for pair in members if pair[1] not in counts} <= {
        (family, name) for family, fields in kiln._native.FIELDS.items() for name in fields
    }
    assert {family for family, _ in members} == set(kiln._native.FIELDS)

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import kiln
import kiln.torch
import simulation

BF16 = {"atol": 2e-2, "rtol": 2e-2}


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def prompt(device, tokens, heads=4):
    return (*(random(device, tokens, h, 64) for h in (heads, 2, 2)), ints(device, 0, tokens))


def attend(q, k, v, starts, **options):
    return kiln.torch.attention(q, k, v, starts, kv_starts=starts, **options)


def sdpa(q, k, v, bias=None):
    q, k, v = (tensor.float().transpose(0, 1) for tensor in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=True)
    return out.transpose(0, 1).bfloat16()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


def test_attention_equals_sdpa(device):
    q, k, v, starts = prompt(device, 70)
    torch.testing.assert_close(attend(q, k, v, starts), sdpa(q, k, v), **BF16)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_an_expression_reads_its_inputs_by_name(device, backend):
    q, k, v, starts = prompt(device, 33)
    slopes = torch.rand(4, device=device)

    def layer(q):
        return attend(
            q,
            k,
            v,
            starts,
            mask="q_pos - kv_pos < width[0]",
            score="score - slopes[head] * (q_pos - kv_pos)",
            inputs={"width": ints(device, 9), "slopes": slopes},
        )

    distance = torch.arange(33, device=device)[:, None] - torch.arange(33, device=device)
    bias = (-slopes[:, None, None] * distance).masked_fill((distance < 0) | (distance > 8), -1e9)
    result = (compiled(layer, backend=backend) if backend else layer)(q)
    torch.testing.assert_close(result, sdpa(q, k, v, bias), **BF16)


@pytest.mark.parametrize("ascending", ["doc_ids", ["doc_ids"]])
def test_only_the_named_inputs_ascend(device, ascending):
    from kiln.torch._functions import _declarations

    inputs = {"doc": ints(device, 1, 0), "doc_ids": ints(device, 0, 1)}
    declared = dict(_declarations(inputs, ascending))
    assert [name for name in inputs if declared[name].endswith("ascending")] == ["doc_ids"]


def test_moe_equals_a_loop_over_tokens(device):
    x = random(device, 5, 64)
    gate_up, down = random(device, 4, 96, 64) / 8, random(device, 4, 64, 48) / 8
    weights, ids = torch.rand(5, 4, device=device).topk(2)
    expected = torch.zeros(5, 64, device=device)
    for token in range(5):
        for weight, expert in zip(weights[token], ids[token], strict=True):
            gate, up = (gate_up[expert].float() @ x[token].float()).chunk(2)
            expected[token] += weight * (down[expert].float() @ (F.silu(gate) * up))
    result = kiln.torch.moe(x, gate_up, down, ids, weights)
    torch.testing.assert_close(result.float(), expected, **BF16)


def decode_step(q, k, v, cache, slots, starts, lens, table):
    keys, values = cache.split(64, -1)
    kiln.torch.append(k, v, keys, values, slots)
    return kiln.torch.attention(2 * q, keys, values, starts, kv_lens=lens, block_table=table) + 1


def decode_inputs(device, requests):
    rows = torch.arange(requests, device=device, dtype=torch.int32)
    return [
        *prompt(device, requests)[:3],
        random(device, requests, 16, 2, 128),
        16 * rows + 9,
        torch.arange(requests + 1, device=device, dtype=torch.int32),
        torch.full_like(rows, 10),
        rows[:, None],
    ]


def test_one_compiled_graph_writes_the_cache_and_attends_at_any_batch_size(device):
    step = compiled(decode_step, dynamic=True)
    for requests in (5, 7):
        inputs = decode_inputs(device, requests)
        copies = [tensor.clone() for tensor in inputs]
        with torch.compiler.set_stance("default" if requests == 5 else "fail_on_recompile"):
            result = step(*inputs)
        torch.testing.assert_close(result, decode_step(*copies), **BF16)
        assert torch.equal(inputs[3], copies[3])
        assert torch.equal(inputs[3][:, 9, :, :64], inputs[1])


def test_inductors_code_skips_the_dispatcher(device):
    q, k, v, starts = prompt(device, 21)
    result, (code,) = run_and_get_code(compiled(attend), q, k, v, starts, scale=1 / 8, max_q_len=21)
    assert "kiln.torch.run(" in code
    torch.testing.assert_close(result, sdpa(q, k, v), **BF16)


def test_a_compiled_function_follows_a_change_of_heads(device):
    layer = compiled(attend, backend="aot_eager")
    for heads in (2, 4, 8):
        q, k, v, starts = prompt(device, 9, heads)
        torch.testing.assert_close(layer(q, k, v, starts), sdpa(q, k, v), **BF16)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, starts):
        out = torch.empty_like(q)
        descriptor = {"op": "attention", "q_heads": 4, "kv_heads": 2, "head_dim": 64}
        kiln.torch.run(descriptor, q=q, k=k, v=v, out=out, q_starts=starts, kv_starts=starts)
        return out


TRACERS = {
    "make_fx": lambda inputs: make_fx(Layer(), tracing_mode="fake")(*inputs),
    "before dispatch": lambda inputs: make_fx(Layer(), pre_dispatch=True)(*inputs),
    "export": lambda inputs: torch.export.export(Layer(), inputs).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_custom_op(device, tracer):
    traced = TRACERS[tracer](prompt(device, 5))
    assert "torch.ops.kiln.attention" in traced.print_readable(print_output=False)
    q, k, v, starts = prompt(device, 5)
    torch.testing.assert_close(traced(q, k, v, starts), sdpa(q, k, v), **BF16)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_is_refused(device):
    with pytest.raises(kiln.UnsupportedError, match="use torch.compile"):
        torch.jit.trace(Layer(), prompt(device, 5))


def test_a_number_serves_as_a_scale_when_compiled(device):
    q, k, v, starts = prompt(device, 5)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    out = compiled(attend, backend="aot_eager")(q, k, v, starts, v_scale=0.5)
    torch.testing.assert_close(out, sdpa(q, k, v) / 2, **BF16)


def test_the_custom_op_declares_what_it_writes(device):
    q, k, v, starts = prompt(device, 5)
    descriptor = kiln.torch.describe("attention", q_heads=4, kv_heads=2, head_dim=64)
    tensors = {"q": q, "k": k, "v": v, "q_starts": starts, "kv_starts": starts}
    tensors |= {"out": torch.zeros_like(q), "lse": torch.zeros(5, 4, device=device)}
    results = torch.library.opcheck(torch.ops.kiln.attention.default, (descriptor,), tensors)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_parts_merge_into_the_whole_when_compiled(device, backend):
    q, k, v, starts = prompt(device, 8)

    def in_two_parts(q):
        outs, lses = [], [torch.empty(8, 4, device=device) for _ in range(2)]
        for keys, lse in zip((slice(0, 3), slice(3, 8)), lses, strict=True):
            part = ints(device, keys.start, keys.stop)
            outs.append(
                kiln.torch.attention(q, k, v, starts, kv_starts=part, lse=lse, causal=False)
            )
        out = torch.empty_like(q)
        merge = kiln.torch.describe("merge", q_heads=4, value_dim=64)
        kiln.torch.run(merge, part_outs=outs, part_lses=lses, out=out)
        return out

    whole = sdpa(q, k, v, torch.zeros(8, 8, device=device))
    torch.testing.assert_close(compiled(in_two_parts, backend=backend)(q), whole, **BF16)


def test_a_call_may_have_many_tensors(device):
    outs = [random(device, 3, 4, 64) for _ in range(8)]
    lses, out = torch.randn(8, 3, 4, device=device), torch.empty_like(outs[0])
    merge = kiln.torch.describe("merge", q_heads=4, value_dim=64)
    kiln.torch.run(merge, part_outs=outs, part_lses=lses.unbind(), out=out)
    expected = (lses.softmax(0)[..., None] * torch.stack(outs)).sum(0)
    torch.testing.assert_close(out.float(), expected, **BF16)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_forward_pass_may_want_gradients_but_a_backward_pass_raises(device, mode):
    q, k, v, starts = prompt(device, 6)
    layer = compiled(attend, backend="aot_eager") if mode == "compiled" else attend
    given = torch.empty_like(q) if mode == "eager" else None
    out = layer(q, k.requires_grad_(), v, starts, out=given)
    assert given is None or out is given
    torch.testing.assert_close(out, sdpa(q, k, v), **BF16)
    with pytest.raises(kiln.UnsupportedError, match="no backward pass"):
        out.sum().backward()


def test_describe_spells_dtypes_and_leaves_out_none():
    text = kiln.torch.describe("attention", kv_dtype=torch.float8_e4m3fn, window=None, sinks=True)
    assert json.loads(text) == {"op": "attention", "kv_dtype": "fp8_e4m3", "sinks": True}


def test_a_descriptor_is_spelled_once_for_all_lengths_and_again_after_any_other_change(device):
    spelled, x = [], random(device, 3, 4, 8)

    def spell(*tensors, **fields):
        spelled.append(tensors)
        return kiln.torch.describe("merge", q_heads=4, value_dim=64)

    def is_new(*tensors, **fields):
        spelled.clear()
        kiln.torch._dispatch.derived_runner(spell, (x, *tensors), fields, "out")
        return bool(spelled)

    assert is_new(x, None) and not is_new(random(device, 9, 4, 8), None)
    others = [x.half(), x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2), x[:, :2], x[..., :4]]
    assert all(is_new(other, None) for other in [*others, x[0], x[0, 0], x[0, 0, 0], None])
    assert is_new(None, x)
    assert all(is_new(x, None, causal=value) for value in (True, False, 1))


@pytest.mark.simulated
def test_tensors_of_one_shape_on_two_gpus_get_an_operation_each(device):
    for gpu in (1, 0):
        simulation.claim(gpu)
        attend(*prompt(device, 5))
        assert simulation.launches().device == gpu


def test_a_pytorch_that_cannot_name_its_stream_is_refused(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    with pytest.raises(ImportError, match="exchange table; upgrade"):
        runpy.run_path(kiln.torch._dispatch.__file__)


def test_mistakes_are_named(device):
    q, k, v, starts = prompt(device, 4)
    with pytest.raises(kiln.UnsupportedError, match="dtype is torch.float32.*convert to"):
        attend(q.float(), k, v, starts)
    with pytest.raises(kiln.InvalidArgumentError, match="q, k and v have 4, 3 and 3 axes"):
        attend(q[None], k, v, starts)
    with pytest.raises(kiln.InvalidArgumentError, match="windw"):
        attend(q, k, v, starts, windw=3)
    with pytest.raises(kiln.InvalidArgumentError, match="q_starts has dtype int64; pass int32"):
        attend(q, k, v, starts.long())
    with pytest.raises(kiln.InvalidArgumentError, match='"op"'):
        kiln.torch.run('{"op": "atention"}', q=q)
    with pytest.raises(kiln.InvalidArgumentError, match="q is missing"):
        kiln.torch.run(kiln.torch.describe("attention", q_heads=4, head_dim=64), k=k)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_lengths(device):
    inputs = decode_inputs(device, 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = decode_step(*inputs)
    inputs[0].normal_()
    inputs[4] += 3
    inputs[6] += 3
    copies = [tensor.clone() for tensor in inputs]
    graph.replay()
    assert torch.equal(result, decode_step(*copies))


@pytest.mark.gpu
def test_a_run_follows_the_work_on_the_current_stream(device):
    q, k, v, starts = prompt(device, 200)
    late = torch.zeros_like(q)
    expected = attend(q, k, v, starts)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = attend(late.copy_(q), k, v, starts)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_the_compilers_own_cuda_graphs(device):
    layer = compiled(attend, mode="reduce-overhead")
    for _ in range(4):
        q, k, v, starts = prompt(device, 40)
        torch.testing.assert_close(layer(q, k, v, starts), sdpa(q, k, v), **BF16)

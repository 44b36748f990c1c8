import runpy

import pytest
import torch

import kiln
import kiln.torch
from shell import ROOT

HEADS, DIM = 2, 64


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def inputs(device, tokens):
    shapes = dict.fromkeys(["q", "k", "v", "gate"], (HEADS, DIM)) | {"beta": (HEADS,)}
    return {
        **{name: torch.randn(tokens, *s, device=device).bfloat16() for name, s in shapes.items()},
        "a_log": torch.zeros(HEADS, device=device),
        "gate_bias": torch.full((HEADS, DIM), -3.0, device=device),
    }


def rows(tensors, part):
    weights = ("a_log", "gate_bias")
    return {name: value if name in weights else value[part] for name, value in tensors.items()}


def test_whole_layers_equal_those_of_transformers(device):
    script = runpy.run_path(str(ROOT / "tools/bench/transformers_delta_rule.py"))
    assert script["main"](device) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 333])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"gate": "softplus", "conv_taps": 4, "out_norm": "sigmoid"},
        {"gate": "softplus", "conv_taps": 4, "out_norm": "silu", "decay": "head", "value_heads": 4},
    ],
    ids=["kda", "kimi", "qwen"],
)
def test_outputs_and_states_equal_those_of_fla(device, monkeypatch, fields, tokens):
    monkeypatch.setenv("FLA_DISABLE_BACKEND_DISPATCH", "1")
    pytest.importorskip("fla")
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    from delta_rule_peers import Batch

    batch = Batch({"heads": 2, "head_dim": 128, "batch": [{"count": 3, "q": tokens}], **fields})
    state, layer = batch.state.clone(), {}
    if batch.taps:
        layer = {
            "conv_weight": torch.cat(batch.conv_weights),
            "conv_state": torch.cat(batch.windows, 1)[..., 1:],
            "out_gate": batch.out_gate.flatten(0, 1),
            "norm_weight": batch.norm_weight,
            "out_norm": batch.out_norm,
        }
    out = kiln.torch.delta_rule(
        *(x.flatten(0, 1) for x in (*batch.qkv, batch.gate, batch.beta)),
        state,
        a_log=batch.a_log,
        gate_bias=batch.gate_bias,
        gate_bound=batch.gate_bound,
        q_starts=tokens * ints(device, 0, 1, 2, 3),
        **layer,
    )
    expected = batch.run(value_major=True, in_chunks=False)
    for got, wanted in zip((out, state), expected, strict=True):
        got, wanted = (x.float().reshape(len(got), -1) for x in (got, wanted))
        assert ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 2e-2


def test_a_compiled_call_updates_the_state_as_an_eager_one_does(device):
    tensors = inputs(device, 45)
    batch = {"q_starts": ints(device, 0, 44, 45), "state_slots": ints(device, 2, 0)}
    initial = torch.randn(3, HEADS, DIM, DIM, device=device)

    def layer(state):
        return kiln.torch.delta_rule(**tensors, **batch, state=state, gate_bound=5.0)

    torch.compiler.reset()
    eager, compiled = initial.clone(), initial.clone()
    assert torch.equal(layer(eager), torch.compile(layer, fullgraph=True)(compiled))
    assert torch.equal(eager, compiled)
    assert [torch.equal(*pair) for pair in zip(eager, initial, strict=True)] == [False, True, False]


def test_a_run_without_tokens_accepts_drafts(device):
    tensors = inputs(device, 3)
    plain = torch.randn(1, HEADS, DIM, DIM, device=device)
    pools = {"state": plain.clone(), "drafts": torch.empty(1, 2, HEADS, 3 * DIM, device=device)}
    kiln.torch.delta_rule(**rows(tensors, slice(2)), state=plain, q_starts=ints(device, 0, 2))

    for tokens, drafts, accepted in [(3, 2, 0), (0, 0, 1)]:
        kiln.torch.delta_rule(
            **rows(tensors, slice(tokens)),
            **pools,
            q_starts=ints(device, 0, tokens),
            draft_lens=ints(device, drafts),
            accepted_lens=ints(device, accepted),
        )
    torch.testing.assert_close(pools["state"], plain)


def test_kda_names_the_same_operation(device):
    tensors = inputs(device, 4)
    state = torch.randn(4, HEADS, DIM, DIM, device=device)
    expected = kiln.torch.delta_rule(**tensors, state=state.clone(), gate_bound=5)
    out = torch.empty_like(expected)
    kiln.torch.run({"op": "kda", "heads": HEADS, "head_dim": DIM}, **tensors, state=state, out=out)
    assert torch.equal(out, expected)


def test_an_out_gate_needs_its_activation(device):
    tensors = inputs(device, 1)
    state = torch.zeros(1, HEADS, DIM, DIM, device=device)
    with pytest.raises(kiln.InvalidArgumentError, match="out_norm"):
        kiln.torch.delta_rule(**tensors, state=state, out_gate=tensors["v"])

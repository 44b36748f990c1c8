"""What kiln/moe.h says moe and repack write."""

import torch
import torch.nn.functional as F

_UNGATED = {
    "gelu": F.gelu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
    "relu2": lambda gate: gate.relu() ** 2,
}
_GATES = {"swiglu": F.silu, "geglu": F.gelu, "geglu_tanh": _UNGATED["gelu_tanh"]}
# For an expression that is also Python.
_FUNCTIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "clamp": torch.clamp,
    "min": lambda a, b: torch.minimum(torch.as_tensor(a), torch.as_tensor(b)),
    "max": lambda a, b: torch.maximum(torch.as_tensor(a), torch.as_tensor(b)),
}


def activate(descriptor, projected, outputs):
    name = descriptor.get("activation", "swiglu")
    if name in _UNGATED:
        return _UNGATED[name](projected)
    if projected.shape[-1] == outputs:
        return eval(name, dict(_FUNCTIONS), {"gate": projected})
    gate, up = {
        "gate_first": projected.chunk(2, -1),
        "up_first": projected.chunk(2, -1)[::-1],
        "interleaved": (projected[:, 0::2], projected[:, 1::2]),
    }[descriptor.get("gate_up_layout", "gate_first")]
    if name == "clamped_swiglu":
        limit, alpha = descriptor.get("clamp", 7), descriptor.get("alpha", 1.702)
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)
    if name in _GATES:
        return up * _GATES[name](gate)
    return eval(name, dict(_FUNCTIONS), {"gate": gate, "up": up})


def _widen(descriptor, values, scales, expert, is_down):
    """One expert's [N, K] in float32. FP8 inputs are not rounded."""
    matrix = values[expert].float()
    weights = descriptor.get("weights")
    if weights in (None, "bf16", "fp16"):
        return matrix
    scales = scales[expert]
    if weights == "fp8_channel":
        return matrix * scales[:, None]
    assert descriptor.get("gate_up_layout") != "interleaved"
    halves = matrix.split(len(matrix) if is_down else descriptor["intermediate"])
    if weights == "fp8_tensor":
        return torch.cat([half * scale for half, scale in zip(halves, scales, strict=True)])
    assert weights == "fp8_block128"
    inner = descriptor.get("intermediate_block", 128)
    height, width = (128, inner) if is_down else (inner, 128)
    rows, columns = (torch.arange(size) for size in halves[0].shape)
    pairs = zip(halves, scales.chunk(len(halves)), strict=True)
    return torch.cat(
        [half * grid[rows[:, None] // height, columns // width] for half, grid in pairs]
    )


def moe(
    descriptor,
    *,
    x,
    out,
    gate_up,
    down,
    expert_ids,
    expert_weights,
    gate_up_scales=None,
    down_scales=None,
    gate_up_input_scales=None,
    down_input_scales=None,
    gate_up_bias=None,
    down_bias=None,
    expert_map=None,
):
    assert not descriptor.get("shared_experts")
    on_input = descriptor.get("weight_on_input", False)
    total = torch.zeros(x.shape, dtype=torch.float32)
    for chosen in range(descriptor["experts"]):
        expert = chosen if expert_map is None else int(expert_map[chosen])
        if not 0 <= expert < len(down):
            continue
        tokens, slots = torch.where(expert_ids == chosen)
        weight = expert_weights[tokens, slots, None].float()
        rows = x[tokens].float() * (weight if on_input else 1)
        rows = rows @ _widen(descriptor, gate_up, gate_up_scales, expert, is_down=False).T
        if gate_up_bias is not None:
            rows += gate_up_bias[expert]
        rows = activate(descriptor, rows, descriptor["intermediate"]).to(x.dtype).float()
        rows = rows @ _widen(descriptor, down, down_scales, expert, is_down=True).T
        if down_bias is not None:
            rows += down_bias[expert]
        total.index_add_(0, tokens, rows * (1 if on_input else weight))
    out.copy_(total)


def repack(descriptor, *, source, packed):
    packed.view(source.dtype).copy_(source.mT.flatten(1))

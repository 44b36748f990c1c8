"""What delta_rule.h promises, one token after another."""

import torch
import torch.nn.functional as F

DEFAULTS = {
    "decay": "channel",
    "gate": "bounded",
    "gate_bound": 5,
    "conv_taps": 0,
    "out_norm": "none",
    "norm_eps": 1e-6,
}


def delta_rule(descriptor, *, q, state, q_starts=None, state_slots=None, **tensors):
    starts = range(len(q) + 1) if q_starts is None else q_starts.tolist()
    for request in range(len(starts) - 1):
        slot = request if state_slots is None else int(state_slots[request])
        if 0 <= slot < len(state):
            rows = slice(starts[request], starts[request + 1])
            _serve(DEFAULTS | descriptor, request, rows, slot, q=q, state=state, **tensors)


def _serve(descriptor, request, rows, slot, *, state, out, scale=0, **tensors):
    def count(name, default):
        return int(tensors[name][request]) if name in tensors else default

    has_state = count("has_state", 1)
    accepted = count("accepted_lens", 0) if has_state else 0
    length = rows.stop - rows.start
    committed = length - count("draft_lens", 0)
    if length == 0 and accepted == 0:
        return

    q, k, v = (tensors[name][rows] for name in "qkv")
    head_dim, group = q.shape[2], v.shape[1] // q.shape[1]
    if history := max(descriptor["conv_taps"] - 1, 0):
        window = tensors["conv_state"][slot]
        earlier = window[:, accepted : accepted + history]
        inputs = torch.cat([x.flatten(1) for x in (q, k, v)], 1).T
        inputs = torch.cat([earlier if has_state else torch.zeros_like(earlier), inputs], 1)
        window[:, : history + length - committed] = inputs[:, committed:]
        taps = tensors["conv_weight"].float()
        sums = sum(taps[:, [tap]] * inputs[:, tap : tap + length] for tap in range(history + 1))
        parts = F.silu(sums).T.to(q.dtype).split([x.shape[1:].numel() for x in (q, k, v)], 1)
        q, k, v = (part.reshape(x.shape) for part, x in zip(parts, (q, k, v), strict=True))
    q, k = (x.float().repeat_interleave(group, 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (scale or head_dim**-0.5)
    decays = _decays(descriptor, tensors["gate"][rows], tensors["a_log"], tensors["gate_bias"])
    beta = tensors["beta"][rows].float().sigmoid()

    now = state[slot].float() if has_state else torch.zeros(state.shape[1:])
    for draft in range(accepted):
        decay, key, update = tensors["drafts"][slot, draft].tensor_split(
            [head_dim, 2 * head_dim], 1
        )
        now = now * decay[:, None] + update[..., None] * key[:, None]
    results = torch.empty(v.shape)
    for token in range(length + 1):
        if token == committed:
            kept = now
        if token == length:
            break
        now = now * decays[token, :, None]
        update = beta[token, :, None] * (v[token] - (now * k[token, :, None]).sum(-1))
        now = now + update[..., None] * k[token, :, None]
        results[token] = (now * q[token, :, None]).sum(-1)
        if token >= committed:
            draft = torch.cat([decays[token], k[token], update], 1)
            tensors["drafts"][slot, token - committed] = draft
    state[slot] = kept

    if descriptor["out_norm"] != "none":
        weight, gate = tensors["norm_weight"].float(), tensors["out_gate"][rows].float()
        results = F.rms_norm(results, weight.shape, weight, descriptor["norm_eps"])
        results = results * (F.silu(gate) if descriptor["out_norm"] == "silu" else gate.sigmoid())
    out[rows] = results


def _decays(descriptor, gate, a_log, bias):
    logits, rate = gate.float() + bias, a_log.exp()[:, None]
    if descriptor["decay"] == "head":
        logits = logits[..., None].expand(-1, -1, descriptor["head_dim"])
    if descriptor["gate"] == "bounded":
        return (-descriptor["gate_bound"] * (rate * logits).sigmoid()).exp()
    return (-rate * F.softplus(logits)).exp()

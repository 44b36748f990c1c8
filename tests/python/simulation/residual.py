"""What residual.h says its runs write."""

import torch
import torch.nn.functional as F


def _rms(descriptor, x):
    return F.rms_norm(x.float(), x.shape[-1:], eps=descriptor.get("norm_eps", 1e-6))


def _normalized(descriptor, x, norm_weight):
    return x if norm_weight is None else _rms(descriptor, x) * norm_weight


def attn_res(descriptor, prefix, query, out, y=None, restart=0, norm_weight=None, **stored):
    if y is not None:
        prefix.copy_(y if restart else prefix + y)
    blocks = stored["summary"][:, None] if "summary" in stored else stored.get("blocks")
    sources = prefix[:, None] if blocks is None else torch.cat([blocks, prefix[:, None]], 1)
    logits = _rms(descriptor, sources) @ query
    if "summary" in stored:
        logits[:, 0] = stored["summary_lse"]
    average = (logits.softmax(1)[..., None] * sources).sum(1)
    out.copy_(_normalized(descriptor, average, norm_weight))


def attn_res_summary(descriptor, blocks, queries, summaries, lse):
    logits = queries @ _rms(descriptor, blocks).mT
    summaries.copy_(logits.softmax(-1) @ blocks.float())
    lse.copy_(logits.logsumexp(-1))


def _sinkhorn(logits, rounds, eps):
    matrix = logits.softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (rounds - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


def _cast(descriptor, out, out_fp8, out_scales):
    groups = out.float().unflatten(1, (-1, 128))
    scales = (groups.abs().amax(-1) / 448).clamp(min=2**-126)
    if descriptor["fp8_scales"] == "power_of_two":
        scales = scales.log2().ceil().exp2()
    out_scales.copy_(scales)
    out_fp8.copy_((groups / scales[..., None]).flatten(1))


def mhc(descriptor, streams, y=None, pre=None, post=None, comb=None, out=None, **rest):
    if y is not None:
        streams.copy_(post[..., None] * y[:, None] + comb.mT @ streams.float())
    if out is None:
        return
    shares = None if pre is None else pre.clone()
    if "weight" in rest:
        eps = descriptor.get("eps", 1e-6)
        scales = rest["scale"][([0] * 4 + [1] * 4 + [2] * 16)[: len(rest["bias"])]]
        logits = _rms(descriptor, streams.flatten(1)) @ rest["weight"].T * scales + rest["bias"]
        if pre is None:
            shares = logits[:, :4].sigmoid() + eps
        else:
            pre.copy_(logits[:, :4].sigmoid() + eps)
        if logits.shape[1] > 4:
            post.copy_(2 * logits[:, 4:8].sigmoid())
            rounds = descriptor.get("sinkhorn_rounds", 20)
            comb.copy_(_sinkhorn(logits[:, 8:].unflatten(1, (4, 4)), rounds, eps))
    mixed = (shares[..., None] * streams).sum(1)
    out.copy_(_normalized(descriptor, mixed, rest.get("norm_weight")))
    if "out_fp8" in rest:
        _cast(descriptor, out, rest["out_fp8"], rest["out_scales"])


def hyper_connection(descriptor, streams, y=None, inject=None, out=None, **weights):
    if y is not None:
        streams.copy_(streams + inject[..., None] * y[:, None])
    if out is None:
        return
    weights = {name: weight.float() for name, weight in weights.items()}
    offset = 1 if descriptor.get("zero_centered_norm", True) else 0
    normed = _rms(descriptor, streams).flatten(1) * (offset + weights["norm_weight"])
    gates = (F.silu(normed @ weights["down_weight"].T / 4) @ weights["up_weight"].T).sigmoid()
    out.copy_((gates * normed).view(streams.shape).mean(1))
    if "inject_weight" in weights:
        inject.copy_(2 * (normed @ weights["inject_weight"].T / 4).sigmoid())

"""What kiln/attention.h says attention, append and merge write."""

import math

import torch


class _Clamped:
    """An expression's tensor, whose indices are clamped to their axes."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getitem__(self, indices):
        indices = indices if isinstance(indices, tuple) else (indices,)
        pairs = zip(indices, self.tensor.shape, strict=True)
        return self.tensor[tuple(torch.as_tensor(i).clamp(0, size - 1) for i, size in pairs)]


def _evaluate(expression, names, inputs):
    """Of an expression that is also Python over tensors: it uses & and |, not `and` and `or`."""
    for name, value in inputs.items():
        names[name] = _Clamped(value) if getattr(value, "ndim", 0) else value
    *statements, result = (part.strip() for part in expression.split(";"))
    exec("\n".join(statements), {}, names)
    return eval(result, {}, names)


def _head_scales(scale, request):
    scale = torch.as_tensor(1.0 if scale is None else scale)
    return (scale[request] if scale.dim() == 2 else scale).reshape(1, -1, 1)


def attend(
    descriptor,
    *,
    q,
    k,
    v,
    out,
    q_starts,
    lse=None,
    kv_lens=None,
    kv_starts=None,
    block_table=None,
    scale=0.0,
    max_q_len=0,
    q_scale=None,
    k_scale=None,
    v_scale=None,
    sinks=None,
    alibi_slopes=None,
    inputs=None,
):
    heads, kv_heads = q.shape[1], k.shape[-2]
    group = heads // kv_heads
    window, chunk, cap = (descriptor.get(name, 0) for name in ("window", "chunk", "soft_cap"))
    assert descriptor.get("kv_scales", "tensor") == "tensor"
    assert (q_starts.diff() >= 0).all() and q_starts[-1] <= len(q)
    for request, (first, end) in enumerate(zip(q_starts[:-1], q_starts[1:], strict=True)):
        q_len = int(end - first)
        if q_len == 0:
            continue
        kv_len = int((kv_starts.diff() if kv_lens is None else kv_lens)[request])
        q_pos = torch.arange(kv_len - q_len, kv_len)[:, None]
        # Keys behind every window are not read.
        kv_pos = torch.arange(max(0, kv_len - q_len - window + 1) if window else 0, kv_len)
        if block_table is None:
            where = (kv_starts[request] + kv_pos,)
        else:
            where = (block_table[request, kv_pos // k.shape[1]], kv_pos % k.shape[1])
        assert (where[0] >= 0).all()
        keys = (k[where].float() * _head_scales(k_scale, request)).repeat_interleave(group, 1)
        values = (v[where].float() * _head_scales(v_scale, request)).repeat_interleave(group, 1)
        q_scales = _head_scales(q_scale, request).expand(1, kv_heads, 1).repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", q[first:end].float() * q_scales, keys)
        scores *= scale or q.shape[2] ** -0.5

        names = {
            "q_pos": q_pos,
            "kv_pos": kv_pos,
            "head": torch.arange(heads)[:, None, None],
            "token": torch.arange(first, end)[:, None],
            "request": request,
            "q_len": q_len,
            "kv_len": kv_len,
            "score": scores,
            "tanh": torch.tanh,
        }
        if "score" in descriptor:
            scores = _evaluate(descriptor["score"], names, inputs or {}).float()
        if cap:
            scores = cap * torch.tanh(scores / cap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[:, None, None] * (q_pos - kv_pos).abs()
        seen = torch.ones_like(scores, dtype=torch.bool)
        if descriptor.get("causal", True):
            seen &= kv_pos <= q_pos
        if window:
            seen &= q_pos - kv_pos < window
        if chunk:
            seen &= q_pos // chunk == kv_pos // chunk
        if "mask" in descriptor:
            seen &= _evaluate(descriptor["mask"], names, inputs or {})
        scores = scores.masked_fill(~seen, -math.inf)

        total = scores.logsumexp(-1)
        if sinks is not None:
            total = torch.logaddexp(total, sinks[:, None])
        weights = (scores - total.masked_fill(total == -math.inf, 0)[..., None]).exp()
        out[first:end] = torch.einsum("hqk,khd->qhd", weights, values).to(out.dtype)
        if lse is not None:
            lse[first:end] = total.T


def _rotated(rows, angles, interleaved):
    cos, sin = angles.float()[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    rows = rows.float()
    x, y = rows[..., first], rows[..., second]
    rows[..., first], rows[..., second] = x * cos - y * sin, y * cos + x * sin
    return rows


def append(
    descriptor,
    *,
    k,
    v,
    k_cache,
    v_cache,
    slots,
    positions=None,
    cos_sin=None,
    q=None,
    k_scale=None,
    v_scale=None,
):
    assert descriptor.get("kv_scales", "tensor") == "tensor"
    if cos_sin is not None:
        angles = cos_sin[positions.clamp(0, len(cos_sin) - 1)]
        interleaved = descriptor.get("rope_interleaved", False)
        k = _rotated(k, angles, interleaved)
        if q is not None:
            q.copy_(_rotated(q, angles, interleaved))
    page_size = descriptor.get("page_size", 0)
    kept = (slots >= 0) & (slots < len(k_cache) * max(page_size, 1))
    where = (slots[kept] // page_size, slots[kept] % page_size) if page_size else (slots[kept],)
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        most = torch.finfo(cache.dtype).max
        stored = (rows[kept].float() / _head_scales(scale, 0)).clamp(-most, most).to(cache.dtype)
        # PyTorch cannot index FP8 in place.
        cache.view(torch.uint8)[where] = stored.view(torch.uint8)


def merge(descriptor, *, part_outs, part_lses, out, lse=None):
    logs = torch.stack(list(part_lses))
    empty = logs.isinf()
    logs = logs.masked_fill(empty, -math.inf)
    weights = logs.softmax(0).masked_fill(empty, 0)
    parts = torch.stack(list(part_outs)).float().masked_fill(empty[..., None], 0)
    out.copy_((weights[..., None] * parts).sum(0))
    if lse is not None:
        lse.copy_(logs.logsumexp(0))

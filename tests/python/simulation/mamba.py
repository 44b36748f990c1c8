"""What mamba.h and short_conv.h say their runs write."""

import torch
import torch.nn.functional as F


def _requests(x, pool, q_starts=None, state_slots=None, has_state=None, **_):
    """Each live request's rows, its slot, and the state that it starts from."""
    starts = list(range(len(x) + 1)) if q_starts is None else q_starts.tolist()
    for request in range(len(starts) - 1):
        slot = request if state_slots is None else int(state_slots[request])
        if starts[request] < starts[request + 1] and 0 <= slot < len(pool):
            blank = has_state is not None and not has_state[request]
            state = torch.zeros(pool.shape[1:]) if blank else pool[slot].float()
            yield range(starts[request], starts[request + 1]), slot, state


def short_conv(descriptor, x, out, conv_weight, conv_state, conv_bias=0, **batch):
    for rows, slot, past in _requests(x, conv_state, **batch):
        for row in rows:
            window = torch.cat([past, x[row, :, None].float()], 1)
            y = (window * conv_weight).sum(1) + conv_bias
            out[row] = F.silu(y) if descriptor.get("activation", "silu") == "silu" else y
            past = window[:, 1:]
        conv_state[slot] = past


def mamba(descriptor, x, out, dt, a, b, c, state, z=None, dt_bias=0, skip=None, **rest):
    channels, values = x.shape[1], state.shape[-1]

    def per_channel(tensor):
        return tensor.float().repeat_interleave(channels // len(tensor), 0)

    rates = per_channel(a.view(len(a), -1))
    for rows, slot, h in _requests(x, state, **rest):
        h = h.view(channels, values)
        for row in rows:
            step = F.softplus(dt[row].float() + dt_bias)
            step = per_channel(step.clamp(rest.get("dt_min", 0), rest.get("dt_max") or None))
            b_row, c_row = (per_channel(each[row].view(-1, values)) for each in (b, c))
            h = (step[:, None] * rates).exp() * h + (step * x[row])[:, None] * b_row
            y = (h * c_row).sum(1)
            if skip is not None:
                y += per_channel(skip) * x[row]
            if z is not None:
                y *= F.silu(z[row].float())
            if descriptor.get("norm_groups"):
                y = y.view(descriptor["norm_groups"], -1)
                y = F.rms_norm(y, y.shape[1:], eps=rest["norm_eps"]).flatten() * rest["norm_weight"]
            out[row] = y
        state[slot] = h.view(state.shape[1:])

"""What placement.h and row_gather.h promise."""

import torch


def _first_largest(values):
    return values.index(max(values))


def _allocate(counts):
    """[rank][expert]: the pairs that each rank computes."""
    ranks, experts = counts.shape
    homes = torch.arange(experts) // (experts // ranks)
    shares = (counts.sum(0) * (homes == torch.arange(ranks)[:, None])).tolist()
    even, odd = divmod(int(counts.sum()), ranks)
    surplus = [sum(share) - even - (rank < odd) for rank, share in enumerate(shares)]
    quotas = [[0] * ranks for _ in shares]
    while max(surplus) > 0:
        giver, receiver = _first_largest(surplus), surplus.index(min(surplus))
        quotas[giver][receiver] = -surplus[receiver]
        surplus[giver] += surplus[receiver]
        surplus[receiver] = 0
    for giver, left in enumerate([list(share) for share in shares]):
        while any(quotas[giver]):
            receiver, expert = _first_largest(quotas[giver]), _first_largest(left)
            moved = min(quotas[giver][receiver], left[expert])
            quotas[giver][receiver] -= moved
            left[expert] -= moved
            shares[giver][expert] -= moved
            shares[receiver][expert] += moved
    return torch.tensor(shares), homes


def placement(descriptor, expert_ids, counts, dest_ranks, dest_rows, row_starts, **rest):
    ranks, experts = counts.shape
    rank, multiple = rest.get("rank", 0), rest.get("row_multiple") or 1
    copied = rest.get("copied_experts", torch.empty(ranks, 0)).fill_(-1)
    counts = counts.clamp(min=0)
    shares, homes = _allocate(counts)
    groups = torch.arange(experts).repeat(ranks, 1)
    for worker, share in enumerate(shares.tolist()):
        foreign = [(n, e) for e, n in enumerate(share) if n > 0 and homes[e] != worker]
        for slot, (_, expert) in enumerate(sorted(foreign, reverse=True)[: copied.shape[1]]):
            copied[worker, slot], groups[worker, expert] = expert, experts + slot
    sizes = shares.new_zeros(ranks, experts + copied.shape[1]).scatter_(1, groups, shares)
    starts = torch.nn.functional.pad((sizes + -sizes % multiple).cumsum(1), (1, 0))
    row_starts.copy_(starts[rank])
    if "row_counts" in rest:
        rest["row_counts"].copy_(sizes[rank])

    dest_ranks.fill_(-1)
    dest_rows.fill_(-1)
    for expert in range(experts):
        pairs = tuple((expert_ids == expert).nonzero()[: counts[rank, expert]].T)
        numbers = counts[:rank, expert].sum() + torch.arange(len(pairs[0]))
        ends = shares[:, expert].cumsum(0)
        workers = torch.searchsorted(ends, numbers, right=True)
        rows = starts[workers, groups[workers, expert]] + numbers
        dest_ranks[pairs] = workers.int()
        dest_rows[pairs] = (rows - (ends - shares[:, expert])[workers]).int()


def _hash(token_ids, multipliers, head_sizes, head_offsets, pad_token=0, stop_at_pad=0, **rest):
    ngram, heads = len(multipliers), len(head_sizes)
    starts = rest.get("q_starts", torch.arange(len(token_ids) + 1)).tolist()
    indices = torch.full((len(token_ids), heads), -1)
    for request in range(len(starts) - 1):
        had = rest["history"][request].tolist() if "history" in rest else [-1] * (ngram - 1)
        for token in range(starts[request], starts[request + 1]):
            had.append(int(token_ids[token]))
            ended, mixed, hashes = False, 0, []
            for back, multiplier in enumerate(multipliers.tolist()):
                earlier = had[-1 - back]
                ended = ended or earlier < 0 or (back and stop_at_pad and earlier == pad_token)
                mixed ^= (pad_token if ended else earlier) * multiplier % 2**64
                hashes += [mixed] * (heads // (ngram - 1)) if back else []
            for head, size in enumerate(head_sizes.tolist()):
                indices[token, head] = head_offsets[head] + hashes[head] % size if size > 0 else -1
    return indices


def row_gather(descriptor, out, table, table_scale=1.0, first_row=0, **rest):
    rows = (_hash(**rest) if descriptor["ngram"] else rest["indices"].long()) - first_row
    held = (rows >= 0) & (rows < len(table))
    scale = torch.as_tensor(table_scale).float()
    if scale.dim() == 2:
        scale = scale.repeat_interleave(table.shape[1] // scale.shape[1], 1)
    out.zero_()[held] = (table.float() * scale)[rows[held]].to(out.dtype)

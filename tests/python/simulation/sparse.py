"""What the headers say the indexer, top-k and sparse attention write, for paged caches."""

import math

import torch


def _queries(q_starts, kv_lens):
    """Each token with its request, and the count of tokens that it sees."""
    for request, kv_len in enumerate(kv_lens.tolist()):
        first, end = q_starts[request : request + 2].tolist()
        for token in range(first, end):
            yield token, request, max(kv_len - (end - token) + 1, 0)


def _rows(cache, pages, keys):
    return cache[pages[keys // cache.shape[1]], keys % cache.shape[1]].float()


def index_scores(
    descriptor, *, q, k, q_starts, kv_lens, block_table, scores, lens, k_scale=None, weights=None
):
    lens.zero_()
    for token, request, seen in _queries(q_starts, kv_lens):
        keys = torch.arange(seen // descriptor.get("key_tokens", 1))
        products = q[token].float() @ _rows(k, block_table[request], keys).T
        if k_scale is not None:
            products *= _rows(k_scale, block_table[request], keys)
        if block := descriptor.get("sparse_block"):
            row = torch.stack([part.amax(1) for part in products.split(block, 1)], 1)
            row[:, max(row.shape[1] - descriptor.get("local_blocks", 0), 0) :] = math.inf
        else:
            factors = 1 if weights is None else weights[token, :, None]
            row = (factors * products.relu()).sum(0, keepdim=True)
        if descriptor.get("open_block") and seen > 0:
            row = torch.nn.functional.pad(row, (0, 1), value=math.inf)
        lens[token] = row.shape[1]
        scores[token, :, : row.shape[1]] = row


def top_k(descriptor, *, scores, indices, lens=None, q_starts=None, block_table=None):
    indices.fill_(-1)
    for token, rows in enumerate(scores):
        for head, row in enumerate(rows if lens is None else rows[:, : lens[token]]):
            columns = (row > -math.inf).nonzero()[:, 0]
            order = row[columns].argsort(descending=True, stable=True)
            best = columns[order[: descriptor["top_k"]]].sort().values
            if page_size := descriptor.get("page_size"):
                pages = block_table[(q_starts <= token).sum() - 1]
                best = pages[best // page_size] * page_size + best % page_size
            indices[token, head, : len(best)] = best


def attend_blocks(descriptor, *, q, k, v, out, q_starts, kv_lens, block_table, selected_blocks):
    group = q.shape[1] // k.shape[2]
    for token, request, seen in _queries(q_starts, kv_lens):
        for kv_head, blocks in enumerate(selected_blocks[token]):
            keys = torch.arange(seen)
            keys = keys[torch.isin(keys // descriptor["sparse_block"], blocks)]
            keys, values = (_rows(x[:, :, kv_head], block_table[request], keys) for x in (k, v))
            heads = slice(kv_head * group, (kv_head + 1) * group)
            logits = q[token, heads].float() @ keys.T * q.shape[2] ** -0.5
            out[token, heads] = logits.softmax(1) @ values


def attend_slots(descriptor, *, q_latent, q_rope, kv_latent, kv_rope, out, indices, scale):
    for token, slots in enumerate(indices):
        latent, rope = (x.flatten(0, -2)[slots[slots >= 0]].float() for x in (kv_latent, kv_rope))
        logits = q_latent[token].float() @ latent.T + q_rope[token].float() @ rope.T
        out[token] = (logits * scale).softmax(1) @ latent

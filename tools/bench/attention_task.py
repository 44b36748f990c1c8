"""The tensors of an attention or MLA row, laid out as `kiln bench` has them, and their check."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from peer import FP8_TOLERANCE, TOLERANCE, Row, dtype_of, require_close


def integers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Batch:
    """Q is [tokens, heads, dim]. K and V are likewise, or [pages, page_size, heads, dim].

    MLA has one KV head, whose key is the latent and then the rope part. V views the latent part.
    """

    FIELDS = frozenset(
        {"batch", "q_heads", "kv_heads", "head_dim", "value_dim", "page_size", "dtype", "kv_dtype"}
        | {"causal", "window", "latent_dim", "rope_dim", "top_k"}
    )

    def __init__(self, row: Row) -> None:
        requests = [entry for entry in row["batch"] for _ in range(entry.get("count", 1))]
        self.q_lens: list[int] = [request["q"] for request in requests]
        self.kv_lens: list[int] = [request["kv"] for request in requests]
        self.q_starts = integers([0, *accumulate(self.q_lens)])
        self.kv_starts = integers([0, *accumulate(self.kv_lens)])
        self.kv_lens_tensor = integers(self.kv_lens)
        self.causal: bool = row.get("causal", True)
        self.window: int = row.get("window", 0)
        self.latent_dim: int = row.get("latent_dim", 0)
        self.top_k: int = row.get("top_k", 0)
        dense_mla = self.latent_dim and not self.top_k
        self.page_size: int = row.get("page_size", 64 if dense_mla else 0)
        self.q_heads: int = row["q_heads"]
        self.kv_heads: int = 1 if self.latent_dim else row.get("kv_heads") or self.q_heads
        self.head_dim: int = row.get("head_dim") or self.latent_dim + row.get("rope_dim", 64)
        self.value_dim: int = self.latent_dim or row.get("value_dim") or self.head_dim
        self.scale: float = self.head_dim**-0.5
        self.out_dtype = dtype_of(row)

        def normal(*shape: int, dtype: str) -> torch.Tensor:
            values = torch.randn(shape, dtype=self.out_dtype, device="cuda")
            return values.to(torch.float8_e4m3fn) if dtype == "fp8_e4m3" else values

        dtype: str = row.get("dtype", "")
        kv_dtype: str = row.get("kv_dtype", dtype)
        slots = (sum(self.page_counts), self.page_size) if self.page_size else (sum(self.kv_lens),)
        self.q = normal(sum(self.q_lens), self.q_heads, self.head_dim, dtype=dtype)
        self.k = normal(*slots, self.kv_heads, self.head_dim, dtype=kv_dtype)
        if self.latent_dim:
            self.v = self.k[..., : self.latent_dim]
        else:
            self.v = normal(*slots, self.kv_heads, self.value_dim, dtype=kv_dtype)
        if self.page_size:
            # Each request's pages in turn, and the same as a padded table.
            pages = torch.randperm(len(self.k), dtype=torch.int32)
            lists = list(pages.split(self.page_counts))
            self.pages = pages.cuda()
            self.page_table = torch.nn.utils.rnn.pad_sequence(lists, batch_first=True).cuda()
        if self.top_k:
            self.indices = self.draw_indices()

    @property
    def uniform(self) -> bool:
        return len(set(self.q_lens)) == 1 and len(set(self.kv_lens)) == 1

    @property
    def page_counts(self) -> list[int]:
        return [-(-length // self.page_size) for length in self.kv_lens]

    def new_out(self) -> torch.Tensor:
        return self.q.new_empty((len(self.q), self.q_heads, self.value_dim), dtype=self.out_dtype)

    def draw_indices(self) -> torch.Tensor:
        """For each query, a key from each of `top_k` equal runs of those before it, shuffled."""
        if self.page_size or len(self.q_lens) > 1 or self.kv_lens[0] - self.q_lens[0] < self.top_k:
            raise ValueError("a sparse row must be one unpaged request with top_k earlier keys")
        visible = torch.arange(1 - self.q_lens[0], 1, device="cuda") + self.kv_lens[0]
        bounds = visible[:, None] * torch.arange(self.top_k + 1, device="cuda") // self.top_k
        offsets = torch.randint(1 << 30, (len(visible), self.top_k), device="cuda") % bounds.diff()
        order = torch.rand(offsets.shape, device="cuda").argsort()
        return (bounds[:, :-1] + offsets).gather(1, order).int()

    def slots_seen(self, request: int, query: int) -> torch.Tensor:
        if self.top_k:
            return self.indices[query]
        kv_len = self.kv_lens[request]
        end = kv_len - self.q_lens[request] + query + 1 if self.causal else kv_len
        keys = torch.arange(max(0, end - self.window) if self.window else 0, end, device="cuda")
        if not self.page_size:
            return keys + sum(self.kv_lens[:request])
        pages = self.page_table[request, keys // self.page_size]
        return pages * self.page_size + keys % self.page_size

    def check(self, out: torch.Tensor) -> None:
        """Compares the end queries of the end requests with plain attention in float32."""
        tolerance = FP8_TOLERANCE if self.k.element_size() == 1 else TOLERANCE
        for request in {0, len(self.q_lens) - 1}:
            for query in {0, self.q_lens[request] - 1}:
                token = sum(self.q_lens[:request]) + query
                slots = self.slots_seen(request, query)
                k, v = (t.flatten(0, -3)[slots].float() for t in (self.k, self.v))
                q = self.q[token].float().unflatten(0, (self.kv_heads, -1))
                scores = torch.einsum("hgd,nhd->hgn", q, k) * self.scale
                expected = torch.einsum("hgn,nhd->hgd", scores.softmax(-1), v)
                require_close(out[token], expected.flatten(0, 1), tolerance)

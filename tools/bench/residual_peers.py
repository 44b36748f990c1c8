"""The residual operations under torch.compile, in transformers, and in FLA if that is installed."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from peer import Row, Setting, dtype_of, require_close
from torch import Tensor
from torch.nn.functional import silu

EPS = 1e-6
STREAMS = 4

# What a run leaves: the next sublayer's input first, then the new residual and coefficients.
Results = tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    formula: Callable[[], Results]
    libraries: dict[str, Callable[[], Results]] = field(default_factory=dict)


def normal(*shape: int, dtype: torch.dtype = torch.float32, std: float = 1) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=std)


def rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def attn_res_case(row: Row) -> Case:
    tokens, hidden, dtype = row["tokens"], row["hidden"], dtype_of(row)
    options = row.get("options", {})
    summarized = options.get("summary", False)
    blocks = normal(tokens, 1 if summarized else options.get("blocks", 8), hidden, dtype=dtype)
    prefix, y = normal(tokens, hidden, dtype=dtype), normal(tokens, hidden, dtype=dtype)
    query, lse = normal(hidden, std=hidden**-0.5), normal(tokens, 1)
    norm_weight = normal(hidden, dtype=dtype)

    def logits(sources: Tensor) -> Tensor:
        return (sources * query).sum(-1) * torch.rsqrt(sources.square().mean(-1) + EPS)

    def formula() -> Results:
        running = prefix + y
        stored, own = blocks.float(), running.float()[:, None]
        shares = torch.cat([lse if summarized else logits(stored), logits(own)], 1).softmax(1)
        mixed = (shares[:, :-1, None] * stored).sum(1) + shares[:, -1:] * own[:, 0]
        return (rms(mixed) * norm_weight).to(dtype), running

    if summarized or importlib.util.find_spec("fla") is None:
        return Case(formula)

    # It would otherwise hand the call to other libraries.
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    from fla.ops.attnres import fused_attnres

    apart = [block.contiguous() for block in blocks.unbind(1)]
    key_weight = torch.ones_like(query)

    def fla() -> Results:
        running = prefix + y
        return fused_attnres(query, [*apart, running], key_weight, norm_weight, EPS), running

    return Case(formula, {"FLA": fla})


def attn_res_summary_case(row: Row) -> Case:
    tokens, hidden, dtype = row["tokens"], row["hidden"], dtype_of(row)
    options = row.get("options", {})
    blocks = normal(tokens, options.get("blocks", row.get("max_blocks", 8)), hidden, dtype=dtype)
    queries = normal(options.get("queries", 24), hidden, std=hidden**-0.5)

    def formula() -> Results:
        logits = (rms(blocks.float()) @ queries.T).mT
        return logits.softmax(-1).to(dtype) @ blocks, logits.logsumexp(-1)

    return Case(formula)


def sinkhorn(logits: Tensor, rounds: int) -> Tensor:
    matrix = logits.softmax(-1) + EPS
    for axis in [-2] + [-1, -2] * (rounds - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
    return matrix


def mhc_case(row: Row) -> Case:
    tokens, hidden, dtype = row["tokens"], row["hidden"], dtype_of(row)
    single_pass = row.get("single_pass", False)
    streams, y = normal(tokens, STREAMS, hidden, dtype=dtype), normal(tokens, hidden, dtype=dtype)
    pre, post, comb = normal(tokens, 4), normal(tokens, 4), normal(tokens, 4, 4)
    weight = normal(24, STREAMS * hidden, std=(STREAMS * hidden) ** -0.5)
    scale, bias, norm_weight = normal(3), normal(24), normal(hidden, dtype=dtype)

    def formula() -> Results:
        carried = (comb[..., None] * streams[:, :, None]).sum(1)
        updated = (post[..., None] * y[:, None] + carried).to(dtype)
        sums = rms(updated.flatten(1).float()) @ weight.T
        new_pre = (scale[0] * sums[:, :4] + bias[:4]).sigmoid() + EPS
        new_post = 2 * (scale[1] * sums[:, 4:8] + bias[4:8]).sigmoid()
        new_comb = sinkhorn((scale[2] * sums[:, 8:] + bias[8:]).view(-1, 4, 4), 20)
        mixed = ((pre if single_pass else new_pre)[..., None] * updated).sum(1)
        return (rms(mixed) * norm_weight).to(dtype), updated, new_post, new_comb, new_pre

    if single_pass:
        return Case(formula)

    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

    connection = model.DeepseekV4HyperConnection(model.DeepseekV4Config(hidden_size=hidden))
    connection.fn.data, connection.scale.data, connection.base.data = weight, scale, bias
    norm = model.DeepseekV4RMSNorm(hidden, EPS)
    norm.weight.data = norm_weight

    def transformers() -> Results:
        updated = post.to(dtype)[..., None] * y[:, None] + comb.to(dtype).mT @ streams
        new_post, new_comb, mixed = connection(updated[None])
        return norm(mixed[0]), updated, new_post[0], new_comb[0]

    return Case(formula, {"transformers": transformers})


def hyper_connection_case(row: Row) -> Case:
    tokens, hidden, rank, dtype = row["tokens"], row["hidden"], row["rank"], dtype_of(row)
    flat = STREAMS * hidden
    options = row.get("options", {})
    streams, y = normal(tokens, STREAMS, hidden, dtype=dtype), normal(tokens, hidden, dtype=dtype)
    inject, norm_weight = normal(tokens, STREAMS), normal(flat, dtype=dtype, std=0.5)
    # Stacked, so that the peer needs one GEMM for both.
    stacked = normal(rank + 2 * STREAMS, flat, dtype=dtype, std=flat**-0.5)
    up_weight = normal(flat, rank, dtype=dtype, std=rank**-0.5)

    def combine() -> Tensor:
        if not options.get("y", True):
            return streams
        return (streams + inject[..., None] * y[:, None]).to(dtype)

    if options.get("next") == "nothing":
        return Case(lambda: (combine(),))

    def formula() -> Results:
        updated = combine()
        normed = (rms(updated.float()).flatten(1) * (1 + norm_weight.float())).to(dtype)
        sums = normed @ stacked.T / STREAMS
        gates = (silu(sums[:, :rank]) @ up_weight.T).sigmoid()
        mixed = (gates * normed).view(-1, STREAMS, hidden).mean(1)
        return mixed, updated, 2 * sums[:, rank : rank + STREAMS].float().sigmoid()

    from transformers.models.qwen4_exp import modeling_qwen4_exp as model

    config = model.Qwen4ExpTextConfig(hidden_size=hidden, hc_lowrank=rank)
    connection = model.Qwen4ExpTextGatedResidual(config)
    connection.hc_norm.weight.data = norm_weight
    connection.input_mix_weight_down.weight.data = stacked[:rank]
    connection.input_mix_weight_up.weight.data = up_weight
    connection.block_inject_weight.weight.data = stacked[rank : rank + STREAMS]
    narrow_inject = inject.to(dtype)

    def transformers() -> Results:
        updated = streams
        if options.get("y", True):
            updated = streams + y[:, None] * narrow_inject[..., None]
        return connection(updated.flatten(1))

    return Case(formula, {"transformers": transformers})


CASES = {
    "attn_res": attn_res_case,
    "attn_res_summary": attn_res_summary_case,
    "mhc": mhc_case,
    "hyper_connection": hyper_connection_case,
}


def residual_settings(row: Row) -> Iterator[Setting]:
    case = CASES[row["op"]](row)
    expected = case.formula()

    def setting(peer: str, function: Callable[[], Results]) -> Setting:
        @torch.no_grad()
        def run() -> Tensor:
            return function()[0]

        return Setting(peer, run, lambda out: require_close(out, expected[0].float()))

    torch.compiler.reset()
    yield setting("torch.compile", torch.compile(case.formula, fullgraph=True, dynamic=False))
    for library, function in case.libraries.items():
        yield setting(library, function)

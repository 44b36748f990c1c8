#!/usr/bin/env python3
"""Compares transformers' greedy generate() on Kiln with the stock path: logits, tokens, speed."""

import argparse
import json
import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import kiln.transformers  # noqa: F401  (registers the back ends)

Row = dict[str, Any]

TINY: Row = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.09,
    "pad_token_id": 0,
}
SLIDING: Row = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
RANDOM_MODELS: dict[str, Row] = {
    "llama": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {**SLIDING, "num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma2": SLIDING,
    "gemma3_text": SLIDING,
}
TEXT = (
    "The harbour froze early that year, and the ferry stayed at its mooring until March. "
    "People crossed to the island on foot, pulling their groceries behind them on sledges. "
    "The keeper of the lighthouse wrote down the thickness of the ice each morning, and the "
    "schoolteacher had her pupils draw a graph of it. When the thaw came, nobody was ready. "
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a pretrained model's name or folder")
    source.add_argument("--random", choices=RANDOM_MODELS, help="a tiny model of this type")
    source.add_argument("--config", help="a model's config.json, to fill with random weights")
    parser.add_argument("--layers", type=positive, help="with --config, keep only so many")
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--prompt-tokens", type=positive, default=256, help="of the longest prompt")
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--repeats", type=positive, default=5)
    parser.add_argument(
        "--cache", choices=["dynamic", "static"], default="dynamic", help="static compiles decoding"
    )
    options = parser.parse_args(arguments)
    if options.layers and not options.config:
        parser.error("--layers needs --config")
    return options


def load(options: argparse.Namespace, device: torch.device) -> tuple[Any, Tensor]:
    """The model, and tokens to cut prompts from."""
    if options.model:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        return model, torch.tensor(AutoTokenizer.from_pretrained(options.model)(TEXT).input_ids)
    torch.manual_seed(0)
    if options.config:
        changes = {"num_hidden_layers": options.layers} if options.layers else {}
        config = AutoConfig.from_pretrained(options.config, **changes)
    else:
        config = AutoConfig.for_model(options.random, **TINY, **RANDOM_MODELS[options.random])
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, torch.randint(1, config.vocab_size, (1000,))


def left_padded_prompts(text: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Each starts elsewhere in `text`, and their lengths fall from `length` towards half of it."""
    rows, positions = torch.arange(batch)[:, None], torch.arange(length)
    mask = (positions >= rows * length // (2 * batch)).long()
    return text[(positions + 7 * rows) % len(text)] * mask, mask


def stock_attention(model: Any) -> str:
    """sdpa, unless the model has sinks or a soft cap, which that lacks."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"
    return str(model.config._attn_implementation)


def shared_prefix(expected: Tensor, tokens: Tensor) -> float:
    """The share of tokens that come before their row's first difference."""
    return (expected == tokens).cumprod(1).float().mean().item()


def same_choices(logits: Tensor, others: Tensor) -> float:
    return (logits.argmax(-1) == others.argmax(-1)).float().mean().item()


def distance_from_float32(logits: Tensor, exact: Tensor) -> Row:
    errors = (logits - exact).abs()
    return {
        "mean_logit_error": round(errors.mean().item(), 5),
        "max_logit_error": round(errors.max().item(), 5),
        "agreement_with_float32": same_choices(logits, exact),
    }


def compare(options: argparse.Namespace, device: torch.device) -> Row:
    model, text = load(options, device)
    model.to(device).eval()
    # With no end token and no penalties, every row is greedy and runs to the end.
    model.generation_config = GenerationConfig(
        max_new_tokens=options.new_tokens, pad_token_id=0, cache_implementation=options.cache
    )
    prompts = left_padded_prompts(text, options.batch, options.prompt_tokens)
    ids, mask = (tensor.to(device) for tensor in prompts)

    def generate(**extras: Any) -> Tensor:
        """The copy to the host waits for the GPU."""
        return model.generate(ids, attention_mask=mask, **extras)[:, ids.shape[1] :].cpu()

    def measure(attention: str) -> tuple[Tensor, Row]:
        torch.compiler.reset()
        tokens = generate()  # also compiles, so it is not timed
        seconds = []
        for _ in range(options.repeats):
            start = time.perf_counter()
            generate()
            seconds.append(time.perf_counter() - start)
        rate = tokens.numel() / statistics.median(seconds)
        return tokens, {"attention": attention, "tokens_per_second": round(rate, 1)}

    def logits_along(tokens: Tensor, **extras: Any) -> Tensor:
        """One near tie changes all that follows, so the paths are compared along one text."""
        steps: list[Tensor] = []

        def follow(_: Tensor, scores: Tensor) -> Tensor:
            forced = tokens[:, len(steps), None].to(device)
            steps.append(scores.clone())
            return torch.full_like(scores, -torch.inf).scatter(1, forced, 0)

        generate(logits_processor=[follow], **extras)
        return torch.stack(steps, 1)

    def use(attention: str, experts: str) -> None:
        model.set_attn_implementation(attention)
        if any(hasattr(module, "_apply_gate") for module in model.modules()):
            model.set_experts_implementation(experts)

    attention = stock_attention(model)
    model.set_attn_implementation(attention)
    expected, stock = measure(attention)
    stock_logits = logits_along(expected)
    use("kiln", "kiln")
    tokens, ours = measure("kiln")
    our_logits = logits_along(expected)
    use("eager", "eager")
    model.float()
    exact_logits = logits_along(expected, cache_implementation="dynamic")

    stock |= distance_from_float32(stock_logits, exact_logits)
    ours |= distance_from_float32(our_logits, exact_logits)
    agreement = {
        "same_context": same_choices(our_logits, stock_logits),
        "shared_prefix": shared_prefix(expected, tokens),
    }
    return {**vars(options), "stock": stock, "kiln": ours, "agreement": agreement}


def main() -> None:
    options = parse(sys.argv[1:])
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    report = compare(options, torch.device("cuda"))
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **report}, indent=2))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Compares vLLM's greedy tokens and speed on Kiln with those on its default kernels."""

import argparse
import json
import os
import statistics
import time
from typing import Any

import torch
from transformers_generate import TEXT, positive, shared_prefix
from vllm import LLM, SamplingParams


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a pretrained model's name or folder")
    parser.add_argument("--batch", type=positive, default=64)
    parser.add_argument("--prompt-tokens", type=positive, default=2048, help="of the longest")
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--repeats", type=positive, default=3)
    return parser.parse_args()


def start(options: argparse.Namespace, on_kiln: bool) -> Any:
    """An engine, in a process of its own that inherits the variable."""
    os.environ["KILN_VLLM_MOE"] = str(int(on_kiln))
    return LLM(
        options.model,
        attention_backend="CUSTOM" if on_kiln else None,
        max_model_len=options.prompt_tokens + options.new_tokens,
        max_num_seqs=options.batch,
        gpu_memory_utilization=0.3,
        enable_prefix_caching=False,  # or only the first round would prefill
    )


def measure(options: argparse.Namespace, engine: Any) -> tuple[torch.Tensor, float]:
    """The new tokens, and how many come in a second."""
    text = engine.get_tokenizer()(TEXT).input_ids
    longest, batch = options.prompt_tokens, options.batch
    lengths = [longest - row * longest // (2 * batch) for row in range(batch)]
    prompts = [
        {"prompt_token_ids": [text[(i + 7 * row) % len(text)] for i in range(length)]}
        for row, length in enumerate(lengths)
    ]
    greedy = SamplingParams(
        temperature=0, max_tokens=options.new_tokens, ignore_eos=True, detokenize=False
    )
    seconds = []
    for _ in range(1 + options.repeats):
        begin = time.perf_counter()
        results = engine.generate(prompts, greedy, use_tqdm=False)
        seconds.append(time.perf_counter() - begin)
    tokens = torch.tensor([result.outputs[0].token_ids for result in results])
    return tokens, round(tokens.numel() / statistics.median(seconds[1:]), 1)


def main() -> None:
    options = parse()
    engines = [start(options, on_kiln) for on_kiln in (False, True)]
    (expected, stock_rate), (tokens, our_rate) = (measure(options, engine) for engine in engines)
    report = {
        **vars(options),
        "tokens_per_second": {"stock": stock_rate, "kiln": our_rate},
        "shared_prefix": shared_prefix(expected, tokens),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

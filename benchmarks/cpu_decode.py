"""Decode speed of a real model on one CPU rank, beside Transformers' own expert implementations."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from rtp_llm_mori import from_pretrained


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=40)
    args = parser.parse_args()

    dtype = getattr(torch, args.dtype)
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    models = {
        "rtp_llm_mori": from_pretrained(args.model, dtype=dtype, device="cpu"),
        "eager": stock,
        "grouped_mm": stock,
    }
    prompt, *tokens = torch.arange(1000, 1016 + args.tokens)[None].split([16] + [1] * args.tokens, 1)
    caches = {name: model(prompt).past_key_values for name, model in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    # Taking turns at each token gives all three the same noise.
    for token in tokens:
        for name, model in models.items():
            if model is stock:
                stock.set_experts_implementation(name)
            start = time.perf_counter()
            model(token, past_key_values=caches[name])
            seconds[name].append(time.perf_counter() - start)
    for name, each in seconds.items():
        print(f"{name}: {statistics.median(each) * 1e3:.1f} ms a token")


if __name__ == "__main__":
    main()
